"""Calls that wait for each other fail even with no timeout. Programs that only seem to do so go on."""

import ctypes
import multiprocessing
import queue
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from goccl import _paths
from harness import Job, refused, same, spare_group

HEARTBEAT = 1
LIMIT = 10 * HEARTBEAT
LONG = LIMIT + 4 * HEARTBEAT
ENV = {"GOCCL_HEARTBEAT_TIMEOUT": str(HEARTBEAT), "GOCCL_TIMEOUT": "0", "GOCCL_STALL_WARNING": "0"}
ON_GPU = ENV | {"TORCH_NCCL_BLOCKING_WAIT": "1"}  # A failure then raises, and leaves the GPU usable.
CYCLE = "ten times GOCCL_HEARTBEAT_TIMEOUT"


def ones(count=4, device="cpu"):
    return torch.ones(count, device=device)


def opposite_order(rank, device="cpu"):
    groups = [dist.new_group(), dist.new_group()]
    with refused(CYCLE, "in the same order"):
        dist.all_reduce(ones(device=device), group=groups[rank])


def opposite_order_through_futures(rank):
    groups = [dist.new_group(), dist.new_group()]
    future = dist.all_reduce(ones(), group=groups[rank], async_op=True).get_future()
    with pytest.raises(RuntimeError, match=CYCLE):
        future.wait()


def opposite_order_in_a_thread_that_is_joined(rank):
    def work():
        groups = [dist.new_group(), dist.new_group()]
        for group in groups:  # This shows which thread the missing call is to come from.
            dist.barrier(group)
        with refused(CYCLE, "in the same order"):
            dist.all_reduce(ones(), group=groups[rank])

    in_a_thread_pool(work)


def both_send(rank):
    with refused(CYCLE, "Start the receives"):
        dist.send(ones(1 << 20), 1 - rank)


def an_empty_receive_that_the_sender_skips(rank):
    with refused(CYCLE, "no elements"):
        if rank == 0:
            dist.recv(ones(0), 1)
        else:
            dist.barrier()


def sleep_past_the_limit():
    time.sleep(LONG)


def in_a_thread_pool(work=sleep_past_the_limit):
    with ThreadPoolExecutor() as pool:
        pool.submit(work).result()


def in_a_process_pool():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(time.sleep, LONG).result()


def behind_a_queue():
    results = queue.Queue()
    threading.Timer(LONG, results.put, [None]).start()
    results.get()


def in_a_wait_with_a_timeout():
    threading.Event().wait(LONG)


EVALUATIONS = [sleep_past_the_limit, in_a_thread_pool, in_a_process_pool, behind_a_queue, in_a_wait_with_a_timeout]


def listeners(rank):
    """Each rank has two threads in a receive, while one main thread waits for the other."""
    messages = [torch.zeros(4), torch.zeros(0)]
    with ThreadPoolExecutor() as pool:
        heard = [pool.submit(dist.recv, message, 1 - rank, tag=tag) for tag, message in enumerate(messages)]
        if rank == 0:
            sleep_past_the_limit()
        dist.barrier()
        for tag, message in enumerate(messages):
            dist.send(torch.ones_like(message), 1 - rank, tag=tag)
        assert [each.result() for each in heard] == [1 - rank] * 2
    same(messages[0], ones())


def main_threads_that_listen(rank):
    speaker = threading.Thread(target=lambda: (sleep_past_the_limit(), dist.send(ones(), 1 - rank)))
    speaker.start()
    assert dist.recv(torch.zeros(4), 1 - rank) == 1 - rank
    speaker.join()


def save_beside_an_evaluation(rank, directory, device="cpu", evaluation=0):
    """Rank 0's saving thread waits for rank 1, which saves only once rank 0 has evaluated and all-reduced."""
    group = dist.new_group() if device == "cpu" else dist.group.WORLD
    state, metric = {"weights": ones()}, ones(device=device)
    dist.all_reduce(metric)
    if rank == 0:
        saving = dcp.async_save(state, checkpoint_id=directory, process_group=group)
        EVALUATIONS[evaluation]()
    dist.all_reduce(metric)
    same(metric, 4 * ones())
    if rank == 1:
        saving = dcp.async_save(state, checkpoint_id=directory, process_group=group)
    saving.result()


def a_future_beside_an_evaluation(rank):
    """Rank 0's main thread has started a call, but what it waits for is the pool."""
    group, early, late = dist.new_group(), ones(), ones()
    if rank == 0:
        future = dist.all_reduce(early, group=group, async_op=True).get_future()
        in_a_thread_pool()
    dist.all_reduce(late)
    if rank == 1:
        future = dist.all_reduce(early, group=group, async_op=True).get_future()
    future.wait()
    same(early + late, 4 * ones())


def a_worker_that_waits_for_its_own_pool(rank):
    """Rank 0's main thread waits for rank 1's, which waits for rank 0's worker."""
    group = dist.new_group()

    def work():
        dist.barrier(group)
        if rank == 0:
            in_a_thread_pool()
        dist.barrier(group)

    with ThreadPoolExecutor() as pool:
        done = pool.submit(work) if rank == 0 else work()
        dist.barrier()
        if done:
            done.result()


def a_slow_save(rank, directory):
    """Both main threads wait, and so does rank 0's saving thread. Only rank 1's is at work."""

    class SlowWriter(dcp.FileSystemWriter):
        def write_data(self, plan, planner):
            if rank == 1:
                sleep_past_the_limit()
            return super().write_data(plan, planner)

    saving = dcp.async_save({"weights": ones()}, storage_writer=SlowWriter(directory), process_group=dist.new_group())
    if rank == 0:
        saving.result()
    dist.barrier()
    saving.result()


def run_together(*programs, device="cpu", env=ENV):
    """Runs each function, with its arguments, as a job of two ranks. They mostly wait, so they can overlap."""
    jobs = []
    try:
        for _ in programs:
            jobs.append(Job(2, device, env))
        for job, (function, arguments) in zip(jobs, programs, strict=True):
            job.start(function, **arguments)
        for job in jobs:
            job.results()
    finally:
        for job in jobs:
            job.close()


def test_cycles_fail_and_their_lookalikes_survive(tmp_path):
    run_together(
        (opposite_order, {}),
        (opposite_order_through_futures, {}),
        (opposite_order_in_a_thread_that_is_joined, {}),
        (both_send, {}),
        (an_empty_receive_that_the_sender_skips, {}),
        (listeners, {}),
        (main_threads_that_listen, {}),
        *(
            (save_beside_an_evaluation, {"directory": tmp_path / str(index), "evaluation": index})
            for index in range(len(EVALUATIONS))
        ),
        (a_future_beside_an_evaluation, {}),
        (a_worker_that_waits_for_its_own_pool, {}),
        (a_slow_save, {"directory": tmp_path / "slow"}),
    )


def cpu_against_cuda(rank):
    with spare_group() as group, refused(CYCLE, "kind of memory"):
        dist.all_reduce(ones(device=["cpu", "cuda"][rank]), group=group)


def a_cuda_message_for_a_cpu_receive(rank):
    with spare_group() as group:
        dist.all_reduce(ones(device="cuda"), group=group)
        with refused(CYCLE, "kind of memory"):
            if rank == 0:
                dist.recv(ones(1 << 20), 1, group)
            else:
                dist.send(ones(1 << 20, "cuda"), 0, group)


def an_empty_call_under_the_drop_in(rank):
    """Rank 0's first call has no elements, so it runs on the host, and rank 1's runs on the GPU."""
    nccl = ctypes.CDLL(str(_paths.built("lib/libnccl.so.2")))
    nccl.ncclGetLastError.restype = ctypes.c_char_p

    class UniqueId(ctypes.Structure):
        _fields_ = (("bytes", ctypes.c_ubyte * 128),)

    unique, comm, error = UniqueId(), ctypes.c_void_p(), ctypes.c_int()
    assert rank != 0 or nccl.ncclGetUniqueId(ctypes.byref(unique)) == 0
    dist.broadcast(torch.frombuffer(unique.bytes, dtype=torch.uint8), 0)
    assert nccl.ncclCommInitRank(ctypes.byref(comm), 2, unique, rank) == 0
    tensor, float32 = ones(device="cuda"), 7
    data = ctypes.c_void_p(tensor.data_ptr())
    error.value = nccl.ncclAllReduce(data, data, ctypes.c_size_t(4 * rank), float32, 0, comm, None)
    while error.value == 0:
        time.sleep(0.02)
        nccl.ncclCommGetAsyncError(comm, ctypes.byref(error))
    message = nccl.ncclGetLastError(comm).decode()
    nccl.ncclCommAbort(comm)
    assert CYCLE in message and "no elements" in message


@pytest.mark.gpu
def test_cycles_on_a_gpu_fail_and_a_save_survives(tmp_path):
    run_together(
        (opposite_order, {"device": "cuda"}),
        (cpu_against_cuda, {}),
        (a_cuda_message_for_a_cpu_receive, {}),
        (an_empty_call_under_the_drop_in, {}),
        (save_beside_an_evaluation, {"directory": tmp_path, "device": "cuda"}),
        device="cuda",
        env=ON_GPU,
    )
