"""Assembles PTX files into compressed cubins, in the directory cubin/ beside them."""

import argparse
import bz2
import hashlib
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

# Reductions must give the host's bits, so a product is never fused with a sum. Flushing to zero is not an option of
# ptxas: each instruction of the PTX says whether it flushes.
OPTIONS = ["--fmad=false", "--warning-as-error"]


def cubin_path(ptx: Path, arch: str) -> Path:
    """The name has the PTX's hash, so that stale code is never found. cubinName in images.go must agree."""
    digest = hashlib.sha256(ptx.read_bytes()).hexdigest()[:16]
    return ptx.parent / "cubin" / f"{ptx.stem}.sm_{arch}.{digest}.bz2"


def assemble(ptx: Path, arch: str, ptxas: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        cubin = Path(scratch, "cubin")
        result = subprocess.run([ptxas, *OPTIONS, f"--gpu-name=sm_{arch}", "--output-file", cubin, ptx])
        if result.returncode != 0:
            sys.exit(f"ptxas cannot assemble {ptx} for sm_{arch}")
        compressed = bz2.compress(cubin.read_bytes())
    output = cubin_path(ptx, arch)
    output.parent.mkdir(exist_ok=True)
    for earlier in output.parent.glob(f"{ptx.stem}.sm_{arch}.*"):
        earlier.unlink()
    output.write_bytes(compressed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, metavar="PTX")
    parser.add_argument("--arch", nargs=2, action="append", default=[], metavar=("ARCH", "PTXAS"), help="assemble")
    parser.add_argument("--check", nargs="+", default=[], metavar="ARCH", help="fail unless these are current")
    arguments = parser.parse_args()
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        jobs = [pool.submit(assemble, ptx, arch, ptxas) for ptx in arguments.files for arch, ptxas in arguments.arch]
    for job in jobs:
        job.result()
    for ptx in arguments.files:
        for arch in arguments.check:
            if not cubin_path(ptx, arch).exists():
                sys.exit(f"the machine code of {ptx} for sm_{arch} is stale: run make kernels")


if __name__ == "__main__":
    main()
