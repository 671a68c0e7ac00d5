"""Adds the native parts to the package. pyproject.toml has the rest.

A wheel carries the libraries and the command, so that it needs no Go, and any torch backends that `make wheel` has
compiled. It also has the backend's sources, for any other torch. An editable install uses the checkout's files instead.
"""

import runpy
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
    "build/backends/*.so",
    "build/lib/libgoccl.so.*",
    "build/lib/cmake/goccl/*",
    "build/lib/libgoccl-python.so",
    "build/lib/libgoccl-run.so",
    "build/lib/libgoccl-share-gpu.so",
    "build/lib/libnccl*.so*",
    "build/lib/pkgconfig/*.pc",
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
        # A wheel holds no symbolic link. This copy is only for linking, or for a program that opens it by its path.
        shutil.copy(ROOT / "build/lib/libgoccl.so", bundle / "build/lib")
        gather_notices(bundle / "notices")


def gather_notices(directory: Path) -> None:
    """Copy the licences of Go and of every module that the libraries and the command contain."""
    listing = ["go", "list", "-deps", "-f", "{{with .Module}}{{if not .Main}}{{.Path}} {{.Dir}}{{end}}{{end}}"]
    programs = ["-tags=grpcnotrace", "-buildvcs=false", "./capi", "./cmd/goccl", "./core/internal/topo/nvml"]
    lines = subprocess.check_output([*listing, *programs], cwd=ROOT, text=True).splitlines()
    lines.append("go " + subprocess.check_output(["go", "env", "GOROOT"], cwd=ROOT, text=True).strip())
    for module, source in dict(line.split(" ", 1) for line in lines if line).items():
        kinds = ("LICENSE", "LICENCE", "COPYING", "NOTICE", "PATENTS")
        notices = [path for path in Path(source).iterdir() if path.name.upper().startswith(kinds) and path.is_file()]
        if not notices and module != "go":  # Debian keeps Go's elsewhere. The modules of golang.org/x have the same.
            raise SystemExit(f"goccl: the Go module {module} has no licence file")
        (directory / module).mkdir(parents=True, exist_ok=True)
        for notice in notices:
            shutil.copyfile(notice, directory / module / notice.name)


class NativeDistribution(Distribution):
    def has_ext_modules(self) -> bool:
        return True


class AnyPythonWheel(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(
    version=runpy.run_path(str(ROOT / "python/goccl/_version.py"))["read_version"](ROOT / "capi/include"),
    distclass=NativeDistribution,
    cmdclass={"build_py": BuildWithNative, "bdist_wheel": AnyPythonWheel},
    options={"build": {"build_base": "build/python"}},  # setuptools' own default is our build/lib
)
