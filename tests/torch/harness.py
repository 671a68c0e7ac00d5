"""Runs functions on the ranks of a job.

Importing torch takes seconds, so ranks are forked from a server that has imported it, and serve many tests.
"""

import contextlib
import faulthandler
import multiprocessing
import multiprocessing.connection
import os
import re
import signal
import tempfile
import time
import traceback
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import goccl  # noqa: F401

TIMEOUT = float(os.environ.get("GOCCL_TEST_TIMEOUT", "90"))
QUIET_ENV = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
BLOCKING_WAIT = {"TORCH_NCCL_BLOCKING_WAIT": "1"}  # A failed CUDA call then raises, and leaves the GPU usable.
SPINNING = {"GOCCL_PEER_KERNELS": "1"}  # The kernels that ranks with a GPU each run.
HOST_MEMORY = {"NCCL_P2P_DISABLE": "1"}
# The settings with which ranks on one GPU take each path.
GPU_PATHS = {"shared GPU": {}, "peers": SPINNING, "host memory": HOST_MEMORY, "hosts": {"NCCL_SHM_DISABLE": "1"}}
# The paths of GPUs with no peer access, with both kinds of kernel: the number of simulated hosts, and the settings.
DISTANT_PATHS = {
    "host memory": (1, HOST_MEMORY),
    "host memory, spinning": (1, HOST_MEMORY | SPINNING),
    "two hosts": (2, {}),
    "two hosts, spinning": (2, SPINNING),
}

_context = multiprocessing.get_context("forkserver")
# Optimizers and DDP import the second, and the tests of cycles the third.
_context.set_forkserver_preload(["harness", "torch._dynamo", "torch.distributed.checkpoint"])


def _serve(pipe, env, log):
    if log:
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    os.environ.update(QUIET_ENV, **env)
    torch.set_num_threads(1)
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    while True:
        try:
            function, arguments = pipe.recv()
        except EOFError:
            return
        try:
            pipe.send((True, function(**arguments)))
        except BaseException:
            pipe.send((False, traceback.format_exc()))


def join(rank, size, path, device="cpu", **options):
    if device == "cuda":
        torch.zeros(1, device="cuda")
    dist.init_process_group("goccl", store=dist.FileStore(path, -1), rank=rank, world_size=size, **options)


class Job:
    """Processes that have made a default group, unless `joined` is false. Functions get `rank` by keyword.

    `log` is a file for their standard error. The ranks are divided among `hosts` simulated hosts.
    """

    def __init__(self, size, device="cpu", env=None, joined=True, log=None, hosts=1):
        self._directory = tempfile.TemporaryDirectory(prefix="goccl-test-")
        self.store_path = os.path.join(self._directory.name, "store")
        self.pipes, self.processes = [], []
        for rank in range(size):
            host = {"NCCL_HOSTID": f"host{rank * hosts // size}"} if hosts > 1 else {}
            ours, theirs = _context.Pipe()
            process = _context.Process(target=_serve, args=(theirs, (env or {}) | host, log))
            process.start()
            theirs.close()
            self.pipes.append(ours)
            self.processes.append(process)
        try:
            if joined:
                self.run(join, size=size, path=self.store_path, device=device)
        except BaseException:
            self.close()
            raise

    def start(self, function, ranks=None, **arguments):
        for rank in range(len(self.pipes)) if ranks is None else ranks:
            self.pipes[rank].send((function, {"rank": rank, **arguments}))

    def results(self, ranks=None):
        ranks = range(len(self.pipes)) if ranks is None else ranks
        pending = {self.pipes[rank]: rank for rank in ranks}
        results, failures = {}, []
        deadline = time.monotonic() + TIMEOUT
        while pending:
            ready = multiprocessing.connection.wait(pending, max(deadline - time.monotonic(), 0))
            if not ready:
                break
            for pipe in ready:
                rank = pending.pop(pipe)
                try:
                    passed, results[rank] = pipe.recv()
                except (EOFError, ConnectionError):
                    passed, results[rank] = False, "the process died"
                if not passed:
                    failures.append(f"rank {rank}: {results[rank]}")
                    deadline = min(deadline, time.monotonic() + 1)  # The others may be waiting for it.
        for rank in pending.values():
            failures.append(f"rank {rank} did not finish")
            self.signal(rank, signal.SIGUSR1)
            time.sleep(0.1)
        if failures:
            pytest.fail("\n".join(failures), pytrace=False)
        return [results[rank] for rank in ranks]

    def run(self, function, ranks=None, **arguments):
        self.start(function, ranks, **arguments)
        return self.results(ranks)

    def signal(self, rank, number):
        os.kill(self.processes[rank].pid, number)

    def close(self):
        for process in self.processes:
            process.kill()
        for process, pipe in zip(self.processes, self.pipes, strict=True):
            process.join()
            pipe.close()
        self._directory.cleanup()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


def same(actual, expected):
    """Asserts exact equality with a tensor, or with plain values."""
    if not isinstance(expected, torch.Tensor):
        expected = torch.tensor(expected, dtype=actual.dtype)
    torch.testing.assert_close(actual.cpu(), expected.cpu(), rtol=0, atol=0, equal_nan=True)


def same_bits(actual, expected):
    same(actual.contiguous().view(torch.uint8), expected.contiguous().view(torch.uint8))


def noise(seed, *shape, dtype=torch.float32):
    """Values that any rank can reproduce."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def ordered_sum(terms):
    """The documented order: split at the largest power of two below the number of terms."""
    if len(terms) == 1:
        return terms[0]
    split = 1 << (len(terms) - 1).bit_length() - 1
    return ordered_sum(terms[:split]) + ordered_sum(terms[split:])


@contextlib.contextmanager
def refused(*parts):
    """Asserts that the block raises DistBackendError, with all these patterns in its message."""
    with pytest.raises(dist.DistBackendError) as caught:
        yield
    for part in parts:
        assert re.search(part, str(caught.value)), f"{part!r} is not in: {caught.value}"


@contextlib.contextmanager
def spare_group(env=(), **options):
    """A group that a test may break. It is destroyed only when every rank has left the block."""
    dist.barrier()
    with mock.patch.dict(os.environ, env):
        group = dist.new_group(**options)
    yield group
    dist.barrier()
    with contextlib.suppress(dist.DistBackendError):
        group.shutdown()
    dist.destroy_process_group(group)
