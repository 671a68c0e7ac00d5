"""Failed calls under the drop-in, whose clients never ask for an error."""

import ctypes
import os
import signal
import subprocess
import sys
import time

import pytest
import torch
from drop_in import PROGRAMS
from test_semantics import FLOAT32, SUM, UniqueId, attempt, full, holds, nccl, new_id

from goccl import _paths
from harness import GPU_PATHS, QUIET_ENV, TIMEOUT, Job

pytestmark = pytest.mark.gpu

FAULT = "illegal memory access"
CASES = [(path, captured) for path in GPU_PATHS for captured in (False, True)]


def prepare(rank, unique_id, captured):
    """Makes `step`, an all-reduce of `tensor` that ignores its result."""
    global comm, tensor, step
    comm, tensor = ctypes.c_void_p(), full(1)
    nccl("CommInitRank", ctypes.byref(comm), 2, UniqueId.from_buffer_copy(unique_id), rank)

    def step():
        attempt("AllReduce", tensor, tensor, tensor.numel(), FLOAT32, SUM, comm, torch.cuda.current_stream())

    step()
    holds(tensor, 2)
    if captured:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            step()
        step = graph.replay


def lose_rank_1(job, captured, body, **arguments):
    job.run(prepare, unique_id=job.run(new_id, [0])[0], captured=captured)
    job.start(body, [0], **arguments)
    time.sleep(0.3)
    job.signal(1, signal.SIGKILL)
    job.results([0])


def reads(rank):
    step()
    with pytest.raises(RuntimeError, match=FAULT):
        tensor[0].item()


@pytest.mark.parametrize(("path", "captured"), CASES)
def test_a_client_that_checks_nothing_is_stopped(path, captured, tmp_path):
    with Job(2, env=GPU_PATHS[path] | {"GOCCL_HEARTBEAT_TIMEOUT": "2"}, joined=False, log=tmp_path / "log") as job:
        lose_rank_1(job, captured, reads)
    assert "The cause: rank 1 (host" in (tmp_path / "log").read_text()


def ends_it(rank, how, faults):
    step()
    error = ctypes.c_int()
    while error.value == 0:
        time.sleep(0.01)
        nccl("CommGetAsyncError", comm, ctypes.byref(error))
    time.sleep(0.1)
    assert not torch.cuda.current_stream().query()
    nccl(how, comm, 0)
    if faults:
        with pytest.raises(RuntimeError, match=FAULT):
            torch.cuda.synchronize()
    else:
        holds(tensor.fill_(5), 5)


@pytest.mark.parametrize(("path", "captured"), CASES)
@pytest.mark.parametrize("how", ["CommAbort", "CommRevoke", "CommDestroy"])
def test_ending_the_communicator_releases_the_stream(path, captured, how):
    with Job(2, env=GPU_PATHS[path], joined=False) as job:
        lose_rank_1(job, captured, ends_it, how=how, faults=False)


@pytest.mark.parametrize(
    ("how", "blocking", "faults"), [("CommAbort", "0", True), ("CommAbort", "1", False), ("CommRevoke", "0", False)]
)
def test_an_abort_traps_only_where_torchs_watchdog_makes_it(how, blocking, faults):
    env = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1", "TORCH_NCCL_BLOCKING_WAIT": blocking}
    with Job(2, env=env, joined=False) as job:
        lose_rank_1(job, False, ends_it, how=how, faults=faults)


def gives_up_on_a_late_rank(rank, faults):
    step()
    time.sleep(2)
    nccl("CommAbort", comm, 0)
    if faults:
        with pytest.raises(RuntimeError, match=FAULT):
            torch.cuda.synchronize()
    else:
        holds(tensor.fill_(5), 5)


@pytest.mark.parametrize(("stall_warning", "faults"), [("0.5", True), ("60", False)])
def test_an_abort_at_torchs_timeout_traps_the_stalled_call(stall_warning, faults):
    env = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1", "GOCCL_STALL_WARNING": stall_warning}
    with Job(2, env=env, joined=False) as job:
        job.run(prepare, unique_id=job.run(new_id, [0])[0], captured=False)
        job.run(gives_up_on_a_late_rank, [0], faults=faults)


@pytest.mark.parametrize("path", GPU_PATHS)
def test_torchs_watchdog_does_not_let_its_main_thread_save(path, tmp_path):
    # The watchdog aborts after four times the last setting, which is long before goccl would trap by itself.
    settings = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1", "GOCCL_HEARTBEAT_TIMEOUT": "600"}
    settings |= {"TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "200"}
    command = [_paths.built("bin/goccl"), "run", "--", sys.executable, PROGRAMS / "with_a_lost_rank.py"]
    env = os.environ | QUIET_ENV | GPU_PATHS[path] | settings
    ranks = [
        subprocess.Popen(command, env=env | {"RANK": str(rank)}, cwd=tmp_path, stderr=subprocess.PIPE, text=True)
        for rank in range(2)
    ]
    try:
        errors = ranks[0].communicate(timeout=TIMEOUT)[1]
    finally:
        for process in ranks:
            process.kill()
            process.communicate()
    assert ranks[0].returncode != 0
    assert "rank 1 (host" in errors, errors  # The watchdog may end the process before the trap is logged.
    assert not (tmp_path / "result.json").exists()
