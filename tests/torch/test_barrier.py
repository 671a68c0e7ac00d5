"""`barrier()` waits for the GPU, with ranks that share one."""

import ctypes
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from harness import Job, refused, same, spare_group

pytestmark = pytest.mark.gpu


class StreamBlocker:
    """Holds up the current stream until it is lifted, so that no test depends on how long a kernel takes."""

    def __init__(self):
        self._flag = torch.zeros(1, dtype=torch.int32).pin_memory()
        stream, address = torch.cuda.current_stream().cuda_stream, self._flag.data_ptr()
        wait = ctypes.CDLL("libcuda.so.1").cuStreamWaitValue32_v2
        assert wait(ctypes.c_void_p(stream), ctypes.c_void_p(address), 1, 0) == 0  # Until it is 1 or more.

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._flag.numpy()[0] = 1
        torch.cuda.synchronize()


def busy():
    """Gives the current stream some hundreds of milliseconds of work, and returns an event at its end."""
    torch.cuda._sleep(500_000_000)
    end = torch.cuda.Event()
    end.record()
    return end


def use_the_gpu(group=None):
    tensor = torch.ones(1, device="cuda")
    dist.all_reduce(tensor, group=group)
    same(tensor, [2])


def barrier(async_op, **options):
    work = dist.barrier(async_op=async_op, **options)
    if work:
        work.wait()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("async_op", [False, True])
@pytest.mark.parametrize("own_stream", [False, True])
def test_it_waits_for_the_current_stream(async_op, own_stream):
    use_the_gpu()
    with torch.cuda.stream(torch.cuda.Stream() if own_stream else None):
        end = busy()
        barrier(async_op)
        assert end.query()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("async_op", [False, True])
def test_it_waits_for_a_device_that_it_names(async_op):
    with spare_group() as group:
        end = busy()
        barrier(async_op, group=group, device_ids=[0])
        assert end.query()


@pytest.mark.ranks(2)
def test_it_waits_after_a_message(rank):
    with spare_group() as group:
        tensor = torch.ones(1, device="cuda")
        (dist.send if rank == 0 else dist.recv)(tensor, 1 - rank, group)
        end = busy()
        dist.barrier(group)
        assert end.query()


@pytest.mark.ranks(2)
def test_no_rank_leaves_while_a_stream_is_busy_and_later_calls_keep_their_place(rank):
    with spare_group() as group:
        use_the_gpu(group)
        tensor = torch.ones(1)
        if rank == 0:
            with StreamBlocker():
                work = dist.barrier(group, async_op=True)  # It must not block.
                dist.send(tensor, 1)
                dist.recv(tensor, 1)
                assert not work.is_completed()
        else:
            work = dist.barrier(group, async_op=True)
            dist.recv(tensor, 0)
            time.sleep(0.3)
            assert not work.is_completed()
            dist.send(tensor, 0)
        dist.all_reduce(tensor, group=group)
        assert work.is_completed()
        same(tensor, [2])


@pytest.mark.ranks(2)
def test_a_barrier_that_is_dropped_still_takes_place(rank):
    with spare_group() as group:
        use_the_gpu(group)
        if rank == 0:
            busy()
            dist.barrier(group, async_op=True)
            dist.recv(torch.zeros(1), 1)
        else:
            dist.barrier(group)
            dist.send(torch.zeros(1), 0)


@pytest.mark.ranks(2)
def test_a_group_that_has_not_used_the_gpu_leaves_it_alone():
    with spare_group() as group, StreamBlocker():
        dist.barrier(group)
        assert not torch.cuda.current_stream().query()


@pytest.mark.ranks(2)
def test_a_timeout_ends_the_wait_for_the_stream(rank):
    with spare_group() as group:
        use_the_gpu(group)
        dist.barrier()
        if rank == 0:
            options = dist.BarrierOptions()
            options.timeout, options.asyncOp = timedelta(seconds=0.3), False
            with StreamBlocker(), refused("timed out", "CUDA stream"):
                group.barrier(options)


@pytest.mark.ranks(2)
def test_it_does_not_spoil_a_capture():
    use_the_gpu()
    tensor = torch.ones(1, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        tensor.add_(1)
        dist.barrier()
    graph.replay()
    same(tensor, [2])


def has_context_after_naming_the_gpu(rank):
    """It calls the backend itself: torch's own `barrier(device_ids=)` allocates a tensor on the device."""
    options = dist.BarrierOptions()
    options.device_ids = [0]
    dist.group.WORLD._get_backend(torch.device("cuda")).barrier(options).wait()
    return torch._C._cuda_hasPrimaryContext(0)


def test_naming_an_unused_gpu_makes_no_context():
    with Job(2) as job:
        assert job.run(has_context_after_naming_the_gpu) == [False, False]
