"""Many pending calls, and many groups. The work and the threads must not grow faster than they do."""

import os
import threading
import time

import pytest
import torch
import torch.distributed as dist

from harness import same

pytestmark = pytest.mark.ranks(2)

MOST_NEW_THREADS = 80


def threads():
    return len(os.listdir("/proc/self/task"))


def after_rank_0(rank, function):
    """Rank 1 runs the function only when rank 0 has, whose calls are therefore all pending."""
    if rank == 1:
        dist.recv(torch.zeros(1), 0)
    result = function()
    if rank == 0:
        dist.send(torch.zeros(1), 1)
    return result


def cpu_time_of_futures(rank, count):
    values = torch.ones(count)

    def start():
        works = [dist.all_reduce(value, async_op=True) for value in values.split(1)]
        before = time.thread_time()
        return [work.get_future() for work in works], time.thread_time() - before

    futures, spent = after_rank_0(rank, start)
    for future in futures:
        future.wait()
    same(values.unique(), [2])
    return spent


def test_a_future_costs_the_same_however_many_are_pending(rank):
    few, many = cpu_time_of_futures(rank, 2000), cpu_time_of_futures(rank, 20_000)
    assert rank == 1 or many < 30 * few, (few, many)  # Linear growth is 10, and quadratic growth 100.


def test_the_futures_of_many_groups_share_a_few_threads(rank):
    groups = [dist.new_group() for _ in range(150)]
    values = torch.ones(len(groups), 2)

    def start():
        before = threads()
        works = [
            dist.all_reduce(value, group=group, async_op=True)
            for group, row in zip(groups, values, strict=True)
            for value in row.split(1)
        ]
        futures = [work.get_future() for work in works]
        if rank == 0:
            time.sleep(0.2)
            assert threads() < before + MOST_NEW_THREADS
        return futures

    for future in after_rank_0(rank, start):
        future.wait()
    same(values.unique(), [2])
    for group in groups:
        dist.destroy_process_group(group)


def test_callbacks_may_all_wait_for_a_later_one(rank):
    count = 40
    everyone = threading.Barrier(count + 1)

    def start():
        futures = [dist.all_reduce(torch.ones(1), async_op=True).get_future() for _ in range(count)]
        return [future.then(lambda _: everyone.wait()) for future in futures] if rank == 0 else futures

    futures = after_rank_0(rank, start)
    if rank == 0:
        everyone.wait()
    for future in futures:
        future.wait()
