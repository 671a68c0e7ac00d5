"""Runs programs on the drop-in NCCL, and checks from its logs that they really used it."""

import json
import os
import subprocess
import sys
from pathlib import Path

from goccl import _paths
from harness import QUIET_ENV, TIMEOUT

PROGRAMS = Path(__file__).with_name("programs")
# goccl logs this at a communicator's first call on CUDA memory.
CUDA_LOG_LINE = "CUDA calls use "


def run(directory, command, ranks, env=None, flags=("--share-gpu",), calls=True):
    """Returns the program's output. Each rank must have joined through goccl, and made a CUDA call if `calls`."""
    logs = directory / "logs"
    logs.mkdir()
    gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    settings = {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_FILE": f"{logs}/%p", "CUDA_VISIBLE_DEVICES": gpu}
    with (
        (directory / "output.txt").open("w") as file,
        subprocess.Popen(
            [_paths.built("bin/goccl"), "run", *flags, "--", *map(str, command)],
            env={**os.environ, **QUIET_ENV, **settings, **(env or {})},
            cwd=directory,
            stdout=file,
            stderr=subprocess.STDOUT,
        ) as process,
    ):
        try:
            process.wait(3 * TIMEOUT)
        finally:
            process.terminate()  # Unlike a kill, this lets a launcher end its ranks.
    output = (directory / "output.txt").read_text(errors="replace")
    texts = [log.read_text() for log in logs.iterdir()]
    assert process.returncode == 0, "\n".join([*(text[-1500:] for text in texts), output[-10000:]])
    assert sum((CUDA_LOG_LINE if calls else "this is goccl") in text for text in texts) == ranks, texts
    return output


def on_hosts(directory, ranks, hosts, env, program, *arguments, device="cuda"):
    """Returns the output of a program whose ranks are divided among simulated hosts, and checks which path it took."""
    launcher = [sys.executable, Path(__file__).with_name("simulated_hosts.py"), f"--timeout={TIMEOUT}", ranks, hosts]
    on_gpu = device == "cuda"
    settings = env if on_gpu else env | {"CUDA_VISIBLE_DEVICES": ""}
    output = run(directory, [*launcher, program, *arguments], ranks, settings, flags=(), calls=on_gpu)
    if on_gpu:
        path = "stream flags" if hosts == 1 and not env else "kernels over connections"
        texts = [log.read_text() for log in (directory / "logs").iterdir()]
        assert sum(CUDA_LOG_LINE + path in text for text in texts) == ranks, texts
    return output


def torchrun(directory, ranks, program, *arguments, env=None, local_rank_zero=False):
    """Returns what a program written for a GPU per rank has left in result.json."""
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--local-addr=127.0.0.1"]
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    flags = ["--share-gpu", *(["--local-rank-zero"] if local_rank_zero else [])]
    run(directory, [*launcher, *rendezvous, PROGRAMS / program, *arguments], ranks, env, flags)
    return json.loads((directory / "result.json").read_text())
