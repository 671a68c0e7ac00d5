"""Streams, the caching allocator and graphs, with ranks that share a GPU."""

import ctypes
import time

import pytest
import torch
import torch.distributed as dist

from harness import DISTANT_PATHS, Job, noise, ordered_sum, same

pytestmark = pytest.mark.gpu


def delay():
    """Holds up the current stream for some tens of milliseconds."""
    torch.cuda._sleep(60_000_000)


def full(count, value):
    return torch.full((count,), float(value), device="cuda")


@pytest.mark.ranks(2)
@pytest.mark.parametrize("async_op", [False, True])
def test_calls_follow_the_stream_and_do_not_block_the_cpu(rank, async_op):
    tensor = full(1000, 0)
    dist.all_reduce(tensor)
    same(tensor + 1, torch.ones(1000))  # Kernels are loaded now: loading one may wait for the GPU.
    if rank == 1:
        dist.recv(torch.zeros(1), 0)  # Rank 0's call must return before this rank makes its own.
    with torch.cuda.stream(torch.cuda.Stream()):
        delay()
        tensor.fill_(rank + 1)
        work = dist.all_reduce(tensor, async_op=async_op)
        if work:
            work.wait()
        if rank == 0:
            dist.send(torch.zeros(1), 1)
        same(tensor + 1, torch.full((1000,), 4.0))


@pytest.mark.ranks(2)
def test_memory_that_is_freed_at_once_is_not_reused_under_the_call(rank):
    count = 1 << 20
    for stride in (1, 2):
        output = full(2 * count, 0)
        torch.cuda.synchronize()
        dist.barrier()
        if rank == 1:
            time.sleep(0.1)  # Rank 0 has scribbled on all that it could by now.
        dist.all_gather_into_tensor(output, full(count * stride, rank + 1)[::stride], async_op=True)
        reusers = [full(count, -1) for _ in range(8)]
        torch.cuda.synchronize()
        same(torch.stack(output.view(2, count).aminmax(dim=1)), [[1, 2], [1, 2]])
        same(torch.cat(reusers).unique(), [-1])


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("async_op", [False, True])
def test_two_streams_with_the_first_delayed(rank, size, async_op):
    tensors = [full(5000, 0), full(70_000, 0)]
    torch.cuda.synchronize()
    for i, stream in enumerate([torch.cuda.Stream(), torch.cuda.Stream()]):
        with torch.cuda.stream(stream):
            if i == 0 and rank == 0:
                delay()
            tensors[i].fill_(10**i * (rank + 1))
            work = dist.all_reduce(tensors[i], async_op=async_op)
            if work:
                work.wait()
    torch.cuda.synchronize()
    for i, tensor in enumerate(tensors):
        same(tensor.unique(), [10**i * size * (size + 1) // 2])


@pytest.mark.ranks(2)
def test_a_future_orders_its_callbacks_and_its_waiter(rank):
    if rank == 1:
        delay()
    future = dist.all_reduce(full(1 << 20, rank + 1), async_op=True).get_future().then(lambda f: f.value()[0] * 2)
    with torch.cuda.stream(torch.cuda.Stream()):
        same(future.wait().unique(), [6])


def captured(step):
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = step()
    return graph, output


FORMS = ["blocking", "work", "future", "strided"]


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("form", FORMS)
def test_a_graph_replays_a_collective(rank, size, form):
    source = full(1000, 0)

    def step():
        tensor = source * 2
        if form == "blocking":
            dist.all_reduce(tensor)
        elif form == "future":
            dist.all_reduce(tensor, async_op=True).get_future().wait()
        else:
            dist.all_reduce(tensor.view(10, 100).t() if form == "strided" else tensor, async_op=True).wait()
        return tensor + 1

    graph, output = captured(step)
    for replay in range(3):
        source.copy_(noise(10 * replay + rank, 1000))
        graph.replay()
        same(output, ordered_sum([noise(10 * replay + r, 1000) * 2 for r in range(size)]) + 1)
        between = full(1, 1)
        dist.all_reduce(between)
        same(between, [size])


@pytest.mark.ranks(2)
def test_a_graph_replays_messages(rank):
    source, output = full(1000, 0), full(1000, 0)

    def step():
        batch = [dist.P2POp(dist.irecv, output, 1 - rank), dist.P2POp(dist.isend, source, 1 - rank)]
        for work in dist.batch_isend_irecv(batch):
            work.wait()

    graph, _ = captured(step)
    for replay in range(3):
        source.fill_(10 * replay + rank)
        graph.replay()
        same(output.unique(), [10 * replay + 1 - rank])


@pytest.mark.ranks(2)
def test_a_group_can_be_destroyed_before_its_graph():
    group = dist.new_group()
    tensor = full(8, 1)
    graph, _ = captured(lambda: dist.all_reduce(tensor, group=group))
    graph.replay()
    same(tensor, [4] * 8)
    dist.destroy_process_group(group)
    del graph
    dist.all_reduce(tensor)
    same(tensor, [8] * 8)


@pytest.mark.parametrize("path", DISTANT_PATHS)
def test_streams_and_graphs_without_peer_access(path):
    hosts, env = DISTANT_PATHS[path]
    with Job(2, "cuda", env, hosts=hosts) as job:
        for async_op in (False, True):
            job.run(test_calls_follow_the_stream_and_do_not_block_the_cpu, async_op=async_op)
            job.run(test_two_streams_with_the_first_delayed, size=2, async_op=async_op)
        for form in FORMS:
            job.run(test_a_graph_replays_a_collective, size=2, form=form)
        job.run(test_a_graph_replays_messages)


@pytest.mark.ranks(2, env={"CUDA_DEVICE_MAX_CONNECTIONS": "1"})
def test_irecv_then_isend_with_one_hardware_queue(rank):
    sent, received = full(64 << 20, rank + 1), full(64 << 20, 0)
    for work in [dist.irecv(received, 1 - rank), dist.isend(sent, 1 - rank)]:
        work.wait()
    assert (received == 2 - rank).all()


@pytest.mark.ranks(3, env={"NCCL_SHM_DISABLE": "1", "CUDA_DEVICE_MAX_CONNECTIONS": "1"})
def test_tensors_cross_hosts_through_pinned_memory(rank, size):
    """The host path is the reference: the bits must be the same."""
    for count in (3, 3 * 2_000_001):
        on_host = torch.randn(count, generator=torch.Generator().manual_seed(rank)).bfloat16()
        results = []
        for tensor in (on_host.cuda(), on_host):
            swapped, passed = torch.empty_like(tensor), torch.empty_like(tensor)
            dist.all_to_all_single(swapped, tensor)
            works = [dist.irecv(passed, (rank - 1) % size), dist.isend(swapped, (rank + 1) % size)]
            for work in [*works, dist.all_reduce(tensor, async_op=True)]:
                work.wait()
            results.append(torch.cat([tensor, swapped, passed]).cpu())
        assert torch.equal(*results)


def calls_on_expandable_segments(rank, size):
    torch.cuda.empty_cache()
    torch.cuda.memory._set_allocator_settings("expandable_segments:True")  # The variable was read at import.
    for count in (5, 30_000_001):
        ramp = torch.arange(count, device="cuda", dtype=torch.int32)
        tensor = ramp * (rank + 1)
        dist.all_reduce(tensor, async_op=count > 5)
        gathered = torch.empty(size * count, device="cuda", dtype=torch.int32)
        dist.all_gather_into_tensor(gathered, ramp + rank)
        torch.cuda.synchronize()
        assert torch.equal(tensor, ramp * 6)
        assert torch.equal(gathered, torch.cat([ramp + r for r in range(size)]))
    assert all(segment["is_expandable"] for segment in torch.cuda.memory_snapshot())


@pytest.mark.ranks(3, env={})
def test_expandable_segments(rank, size):
    calls_on_expandable_segments(rank, size)


@pytest.mark.ranks(3, env={"GOCCL_REGISTER_ALL": "1"})
def test_expandable_segments_in_large_bounce_buffers(rank, size):
    calls_on_expandable_segments(rank, size)


@pytest.mark.alone
@pytest.mark.ranks(2)
def test_gpu_memory_stays_flat():
    """A peer's mapping would keep each freed gibibyte allocated."""

    def used():
        torch.cuda.synchronize()
        dist.barrier()
        free, total = torch.cuda.mem_get_info()
        dist.barrier()
        return total - free

    before = used()
    for step in range(200):
        tensor = full(1 << 28, step)
        dist.all_reduce(tensor)
        assert tensor[-1].item() == 2 * step
        del tensor
        torch.cuda.empty_cache()
        if step % 10 == 9:
            assert (growth := used() - before) < 5 << 30, f"{growth >> 20} MiB more after {step + 1} steps"


@pytest.mark.ranks(2)
def test_more_than_4_gib_in_one_call(rank):
    tensor = torch.full((2**32 + 5,), rank + 1, dtype=torch.uint8, device="cuda")
    tensor[-5:] = torch.arange(5, device="cuda")
    dist.all_reduce(tensor)
    same(tensor[-7:], [3, 3, 0, 2, 4, 6, 8])
    same(torch.stack(tensor[:-5].aminmax()), [3, 3])
    del tensor
    torch.cuda.empty_cache()


def has_context_after_barrier(rank):
    dist.barrier()
    driver = ctypes.CDLL("libcuda.so.1")
    flags, active = ctypes.c_uint(), ctypes.c_int()
    assert driver.cuInit(0) == 0
    assert driver.cuDevicePrimaryCtxGetState(0, ctypes.byref(flags), ctypes.byref(active)) == 0
    return bool(active.value)


def test_barrier_makes_no_context():
    with Job(2) as job:
        assert job.run(has_context_after_barrier) == [False, False]
