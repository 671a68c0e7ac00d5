"""Runs commands as a reader of the manual would, in a shell that has goccl installed."""

import os
import shlex
import signal
import subprocess
import sys

from goccl import _extension
from harness import QUIET_ENV, TIMEOUT


def install(home):
    """Fills home/bin with the programs of an installation. Returns an environment that has them, and no GPU."""
    _extension.build()
    (home / "bin").mkdir(parents=True)
    for name, arguments in {"python": "", "torchrun": "-m torch.distributed.run", "goccl": "-m goccl"}.items():
        (home / "bin" / name).write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} {arguments} "$@"\n')
        (home / "bin" / name).chmod(0o755)
    return {**os.environ, **QUIET_ENV, "PATH": f"{home}/bin:{os.environ['PATH']}", "CUDA_VISIBLE_DEVICES": ""}


def run(script, directory, env):
    """Returns the standard output of a script that must succeed, followed by its standard error."""
    command = ["bash", "-euo", "pipefail", "-c", script]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=directory, env=env, start_new_session=True, **pipes) as shell:
        try:
            printed = "".join(shell.communicate(timeout=3 * TIMEOUT))
        except BaseException:
            os.killpg(shell.pid, signal.SIGTERM)
            raise
    assert shell.returncode == 0, f"{script}\nfailed after printing:\n{printed}"
    return printed
