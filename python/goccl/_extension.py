"""Builds the C++ backend for the running torch, once, and loads it.

``python -m goccl._extension`` builds it ahead of time. With ``--for-wheel`` and any flags for the linker, it builds one
that a wheel can carry.
"""

import atexit
import fcntl
import functools
import hashlib
import importlib.util
import os
import shlex
import shutil
import stat
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType

import torch
from torch.distributed import DistBackendError

from goccl import _paths

_MODULE = "goccl_torch"
_OLDEST_TORCH = (2, 11)
_TORCH = Path(torch.__file__).parent


def compile_flags(torch_dir: Path = _TORCH) -> list[str]:
    # -O1 halves the build, and the code only translates.
    return [
        *("-std=c++20", "-O1", "-fPIC", "-fvisibility=hidden", "-pthread", "-DNDEBUG"),
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
        *("-I", str(_paths.HEADERS)),
        *("-isystem", str(torch_dir / "include")),
        *("-isystem", str(torch_dir / "include/torch/csrc/api/include")),
        *("-isystem", sysconfig.get_path("include")),
    ]


def _cache_dirs() -> Iterator[Path]:
    """Yield the places for compiled backends, best first. Only a user who has no other gets the last."""
    chosen = os.environ.get("GOCCL_CACHE_DIR")
    if chosen:
        yield Path(os.path.expanduser(chosen)).absolute()
        return
    base = os.environ.get("XDG_CACHE_HOME", "")
    if not os.path.isabs(base):
        base = os.path.expanduser("~/.cache")  # It stays as it is for a user with no HOME and no entry in passwd.
    if os.path.isabs(base):
        yield Path(base, "goccl")
    yield _private_temporary_dir()


def _private_temporary_dir() -> Path:
    """Return a cache in the temporary directory.

    Code is loaded from it, and another user could have made it first. So it must belong to this user, and be closed to
    others.
    """
    path = Path(tempfile.gettempdir(), f"goccl-cache-{os.geteuid()}")
    path.mkdir(mode=0o700, exist_ok=True)
    status = path.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid() or status.st_mode & 0o077:
        raise PermissionError(f"{path} is not a directory that only this user can use")
    return path


def _cached_name(library: Path | None) -> str:
    """Name all that the extension depends on. One in a wheel has no `library`, and finds that from its own place."""
    abi = (torch.version.git_version, torch.compiled_with_cxx11_abi(), sysconfig.get_config_var("SOABI"))
    digest = hashlib.sha256(repr((torch.__version__, abi, str(library))).encode())
    for source in (*sorted(_paths.EXTENSION_SOURCES.glob("*.[ch]*")), _paths.HEADERS / "goccl.h", Path(__file__)):
        digest.update(source.read_bytes())
    return f"torch-{torch.__version__}-{digest.hexdigest()[:16]}.so"


def _cached_path(library: Path) -> Path:
    """Return the extension's path in the first cache that has it or can be written to."""
    name = _cached_name(library)
    refusals = []
    try:
        for directory in _cache_dirs():
            target = directory / "torchext" / name
            try:
                if not target.exists():
                    target.parent.mkdir(parents=True, exist_ok=True)
                    target.with_suffix(".lock").open("w").close()
                return target
            except OSError as error:
                refusals.append(str(error))
    except OSError as error:
        refusals.append(str(error))
    raise DistBackendError(f"goccl: cannot write to its cache ({'; '.join(refusals)}). Set GOCCL_CACHE_DIR.")


def _compiler() -> list[str]:
    chosen = shlex.split(os.environ.get("CXX", ""))
    for command in [chosen] if chosen else [["g++"], ["c++"], ["clang++"]]:
        if shutil.which(command[0]):
            return command
    raise DistBackendError(
        f"goccl: the backend must be compiled once for torch {torch.__version__}, and there is no C++ compiler"
        + (f" named {chosen[0]} (from CXX)." if chosen else ". Install g++, or name one in CXX.")
    )


def _compile(target: Path, library: Path, run_path: str, linker_flags: Sequence[str] = ()) -> None:
    compiler = _compiler()
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        raise DistBackendError("goccl: compiling the backend needs Python.h. Install Python's headers (python3-dev).")
    print(f"goccl: compiling the backend for torch {torch.__version__} (once; about a minute)", file=sys.stderr)
    sys.stderr.flush()
    # Other processes load the target without taking the lock, so it must appear all at once. The temporary name has the
    # process id, because the compiler of a process that was killed may still be writing its own file.
    partial = target.with_suffix(f".{os.getpid()}.partial")
    command = [
        *compiler,
        *compile_flags(),
        *("-shared", "-s", str(_paths.EXTENSION_SOURCES / "module.cpp"), "-o", str(partial)),
        *(str(library), "-Xlinker", "-rpath", "-Xlinker", run_path),
        *("-L", str(_TORCH / "lib"), "-lc10", "-ltorch_cpu", "-ltorch_python", *linker_flags),
    ]
    try:
        result = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
        if result.returncode != 0:
            raise DistBackendError(
                f"goccl: compiling the backend for torch {torch.__version__} failed:\n"
                f"{shlex.join(command)}\n{result.stderr[:8000]}"
            )
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def build() -> Path:
    """Return the extension for this torch, compiling it unless the wheel or the cache has it."""
    if tuple(int(part) for part in torch.__version__.split(".")[:2]) < _OLDEST_TORCH:
        raise DistBackendError(f"goccl: the backend needs torch 2.11 or later, not {torch.__version__}")
    library = _paths.built(_paths.LIBRARY)
    carried = _paths.BACKENDS / _cached_name(None)
    target = carried if carried.exists() else _cached_path(library)
    if target.exists():
        return target
    with target.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # The kernel releases it if its holder dies.
        if not target.exists():
            _compile(target, library, str(library.parent))
    return target


@functools.cache
def load() -> ModuleType:
    spec = importlib.util.spec_from_file_location(_MODULE, build())
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    atexit.register(module.prepare_exit)
    return module


if __name__ == "__main__":
    try:
        if sys.argv[1:2] == ["--for-wheel"]:
            _paths.BACKENDS.mkdir(exist_ok=True)
            _compile(_paths.BACKENDS / _cached_name(None), _paths.built(_paths.LIBRARY), "$ORIGIN/../lib", sys.argv[2:])
        else:
            build()
    except (DistBackendError, FileNotFoundError) as failure:
        sys.exit(str(failure))
