"""Signal handlers that raise during a call of goccl.Communicator, and exits during one."""

import subprocess
import sys
from pathlib import Path

import pytest

import blocked_threads


def run(program):
    program = Path(blocked_threads.__file__).read_text() + program
    return subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=60, check=False)


# Rank 1 is a thread, which makes its call only after the main thread's handlers have run.
SIGNALLED = """
import array, contextlib, goccl, signal, sys, threading
mine, theirs = goccl.Communicator.init_all(2)
alone = goccl.Communicator.from_env()
handled = threading.Semaphore(0)
actions = [{actions}]

def handler(*_):
    action = actions.pop(0)
    handled.release()
    action()

def work(comm, values):
    with {context}:
        comm.allreduce(values, values)

def peer():
    for _ in range(len(actions)):
        await_sleep(threading.main_thread())
        signal.raise_signal(signal.SIGTERM)
        handled.acquire()
    await_sleep(threading.main_thread())
    values = array.array("i", [1])
    with contextlib.suppress(goccl.Error):
        work(theirs, values)
        work(theirs, values)

signal.signal(signal.SIGTERM, handler)
threading.Thread(target=peer).start()
values = array.array("i", [1])
try:
    work(mine, values)
except SystemExit as leaving:
    print(leaving, values[0], end=" ")
    work(mine, values)
    print(values[0])
"""


@pytest.mark.parametrize("context", ["contextlib.nullcontext()", "goccl.group()"])
def test_the_call_finishes_before_the_first_handlers_exception(context):
    actions = "lambda: sys.exit('first'), lambda: sys.exit('second'), lambda: (alone.barrier(), print('own', end=' '))"
    result = run(SIGNALLED.format(actions=actions, context=context))
    assert (result.returncode, result.stdout) == (0, "own first 2 4\n"), result.stderr


def test_ctrl_c_still_ends_a_call_that_has_an_exception_waiting():
    actions = "sys.exit, lambda: signal.default_int_handler(0, None)"
    result = run(SIGNALLED.format(actions=actions, context="contextlib.nullcontext()"))
    assert result.stdout == "" and "\nKeyboardInterrupt\n" in result.stderr, result.stderr


@pytest.mark.parametrize("call", ["mine.recv(bytearray(1), 1)", "mine.barrier()"])
def test_a_daemon_thread_that_returns_during_the_exit_leaves_the_status_alone(call):
    program = f"""
import goccl, sys, threading, time, types
mine, theirs = goccl.Communicator.init_all(2)

class Late:
    def __del__(self, abort=goccl._capi.library().gocclCommAbort, handle=theirs._require_handle(), sleep=time.sleep):
        abort(handle)  # The interpreter is finalizing by now.
        sleep(0.5)

sys.modules["late"] = types.ModuleType("late")
sys.modules["late"].late = Late()
thread = threading.Thread(target=lambda: {call}, daemon=True)
thread.start()
await_sleep(thread)
sys.exit(7)
"""
    result = run(program)
    assert result.returncode == 7 and "abort" in result.stderr, result.stderr
