"""The ``goccl`` command, which is a Go program."""

import os
import signal
import sys

from goccl import _paths


def main() -> None:
    # Python ignores these, and a program that it executes would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    # Python's handler only notes a Ctrl-C for later, and exec would lose the note.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        program = str(_paths.built("bin/goccl"))
        os.execve(program, [program, *sys.argv[1:]], {**os.environ, "GOCCL_PYTHON": sys.executable})
    except OSError as error:
        sys.exit(str(error))
