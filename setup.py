"""Adds the native parts to the package. pyproject.toml has the rest.

A wheel carries the libraries and the command, so that it needs no Go, and the sources of the torch backend, which is
compiled for the user's own torch. An editable install uses the checkout's files instead.
"""

import shutil
import subprocess
from pathlib import Path

from setuptools import Distribution, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_py import build_py

ROOT = Path(__file__).resolve().parent
BUNDLED = (
    "build/bin/goccl*",
    "build/lib/libgoccl-core.so",
    "build/lib/libgoccl.so",
    "build/lib/libgoccl-python.so",
    "build/lib/libnccl*.so*",
    "build/lib/pkgconfig/nccl.pc",
    "capi/include/*.h",
    "capi/include/goccl/*.h",
    "torchext/*.cpp",
    "torchext/*.h",
)


class BuildWithNative(build_py):
    def run(self) -> None:
        super().run()
        if self.editable_mode:
            return
        if not shutil.which("make"):
            raise SystemExit("goccl needs make to build from source")
        if subprocess.run(["make", "native"], cwd=ROOT, check=False).returncode != 0:
            raise SystemExit("goccl: `make native` failed")
        bundle = Path(self.build_lib, "goccl", "_native")
        shutil.rmtree(bundle, ignore_errors=True)
        for source in (path for pattern in BUNDLED for path in ROOT.glob(pattern)):
            target = bundle / source.relative_to(ROOT)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(source, target)


class NativeDistribution(Distribution):
    def has_ext_modules(self) -> bool:
        return True


class AnyPythonWheel(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(
    distclass=NativeDistribution,
    cmdclass={"build_py": BuildWithNative, "bdist_wheel": AnyPythonWheel},
    options={"build": {"build_base": "build/python"}},  # setuptools' own default is our build/lib
)
