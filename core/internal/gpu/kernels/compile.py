"""Compiles CUDA source to PTX with NVRTC: compile.py LIBRARY_DIRECTORY SOURCE OUTPUT [INCLUDE_DIRECTORY]."""

import ctypes
import sys
from pathlib import Path

OPTIONS = [b"--gpu-architecture=compute_70", b"--std=c++17", b"--ftz=false", b"--fmad=false", b"-default-device"]


def compile_to_ptx(libraries: Path, source: Path, includes: list[Path]) -> bytes:
    ctypes.CDLL(str(next(libraries.glob("libnvrtc-builtins.so.*"))))  # NVRTC asks for it by name alone.
    nvrtc = ctypes.CDLL(str(libraries / "libnvrtc.so.12"))
    program = ctypes.c_void_p()

    def fetch(what: str) -> bytes:
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
        text = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{what}")(program, text)
        return text.value

    if nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.read_bytes(), source.name.encode(), 0, None, None):
        sys.exit("NVRTC cannot start")
    options = [*OPTIONS, *(b"--include-path=" + bytes(path) for path in [source.parent, *includes])]
    failed = nvrtc.nvrtcCompileProgram(program, len(options), (ctypes.c_char_p * len(options))(*options))
    log = fetch("ProgramLog").decode().strip()
    if failed or log:  # A warning is an error.
        sys.exit(log or f"NVRTC failed with code {failed}")
    return fetch("PTX")


if __name__ == "__main__":
    libraries, source, output, *includes = map(Path, sys.argv[1:])
    output.write_bytes(compile_to_ptx(libraries, source, includes))
