"""Memory that a program frees is free at once, while its peer waits in a call and so can close no mapping."""

import ctypes
import time

import pytest
import torch
import torch.distributed as dist
from test_semantics import FLOAT32, SUM, UniqueId, nccl, new_id

from harness import GPU_PATHS, Job

pytestmark = [pytest.mark.gpu, pytest.mark.alone]

GIB = 1 << 30


class Backend:
    def __init__(self, rank, unique_id):
        self.all_reduce, self.send, self.recv = dist.all_reduce, dist.send, dist.recv


class DropIn:
    def __init__(self, rank, unique_id):
        self._comm = ctypes.c_void_p()
        nccl("CommInitRank", ctypes.byref(self._comm), 2, UniqueId.from_buffer_copy(unique_id), rank)

    def all_reduce(self, tensor):
        nccl("AllReduce", tensor, tensor, tensor.numel(), FLOAT32, SUM, self._comm, torch.cuda.current_stream())

    def send(self, tensor, peer):
        nccl("Send", tensor, tensor.numel(), FLOAT32, peer, self._comm, torch.cuda.current_stream())

    def recv(self, tensor, peer):
        nccl("Recv", tensor, tensor.numel(), FLOAT32, peer, self._comm, torch.cuda.current_stream())


def freed_bytes(rank, library, control, operation, count, captured):
    """Rank 1 calls last, so it is the one to map the other's memory."""
    token, tensor, graph = torch.ones(1, device="cuda"), torch.zeros(GIB, device="cuda"), torch.cuda.CUDAGraph()
    library.all_reduce(token)

    def step(part):
        dist.barrier(control)
        time.sleep(0.02 * rank)
        if operation == "all_reduce":
            library.all_reduce(part)
        else:
            (library.send if (operation == "send") == (rank == 0) else library.recv)(part, 1 - rank)

    for _ in range(3):
        step(tensor[:count])
    if captured:
        with torch.cuda.graph(graph):
            step(tensor[:count])
        graph.replay()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    if rank == 1:
        library.all_reduce(token)
    dist.barrier(control)
    before = torch.cuda.mem_get_info()[0]
    if rank == 0:
        del tensor, graph
        torch.cuda.empty_cache()
    freed = torch.cuda.mem_get_info()[0] - before
    if rank == 0:
        library.all_reduce(token)
    torch.cuda.synchronize()
    return freed


def frees(rank, through, unique_id):
    library, control = through(rank, unique_id), dist.new_group()
    cases = [(GIB, False), (1 << 20, False), (1 << 24, True), (1 << 20, True)]
    for count, captured in cases:
        for operation in ["all_reduce", "send", "recv"]:
            freed = freed_bytes(rank, library, control, operation, count, captured)
            assert rank == 1 or freed > 3.9 * GIB, f"{freed >> 20} MiB after {operation}, {count=}, {captured=}"


@pytest.mark.parametrize("path", GPU_PATHS)
@pytest.mark.parametrize("through", [Backend, DropIn])
def test_a_freed_tensor_is_free_at_once(path, through):
    with Job(2, "cuda", GPU_PATHS[path]) as job:
        job.run(frees, through=through, unique_id=job.run(new_id, [0])[0])
