"""Signal handlers that raise during a call, and jobs that are suspended during one."""

import contextlib
import os
import signal
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from blocked_threads import await_sleep
from harness import Job, refused, same, spare_group


class PreemptedError(Exception):
    pass


def preempt():
    raise PreemptedError


@contextlib.contextmanager
def signalled(*actions):
    """Sends this process a SIGTERM for each action, which its handler takes. After the last, rank 1 is told to come."""
    left = list(actions)

    def send_one():
        await_sleep(threading.main_thread())
        os.kill(os.getpid(), signal.SIGTERM)

    def handler(*_):
        action = left.pop(0)
        if left:
            threading.Thread(target=send_one).start()
        else:
            dist.send(torch.zeros(1), 1, tag=99)
        action()

    before = signal.signal(signal.SIGTERM, handler)
    try:
        threading.Thread(target=send_one).start()
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def come_after_the_signals():
    dist.recv(torch.zeros(1), 0, tag=99)


def all_reduce(rank, tensor, group):
    dist.all_reduce(tensor, group=group)


def wait(rank, tensor, group):
    dist.all_reduce(tensor, group=group, async_op=True).wait()


def recv(rank, tensor, group):
    if rank == 0:
        dist.recv(tensor, 1, group)
    else:
        dist.send(tensor.add_(1), 0, group)


def sparse_all_reduce(rank, tensor, group):
    sparse = tensor.to_sparse()
    try:
        dist.all_reduce(sparse, group=group)
    finally:
        tensor.copy_(sparse.to_dense())


def barrier(rank, tensor, group):
    tensor.add_(1)
    dist.barrier(group)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("call", [all_reduce, wait, recv, sparse_all_reduce, barrier])
def test_the_call_finishes_before_a_handlers_exception(rank, call):
    with spare_group() as group:
        tensor = torch.ones(3)
        if rank == 0:
            with signalled(preempt), pytest.raises(PreemptedError):
                call(rank, tensor, group)
        else:
            come_after_the_signals()
            call(rank, tensor, group)
        same(tensor, [2, 2, 2])
        dist.all_reduce(tensor, group=group)  # As a checkpoint would.
        same(tensor, [4, 4, 4])


@pytest.mark.ranks(2)
def test_the_first_exception_is_kept_through_later_handlers(rank):
    """The last handler makes a call of its own, which must not raise it."""
    handled = []

    def exchange():
        dist.recv(torch.zeros(1), 1, tag=1)
        handled.append(True)

    tensor = torch.ones(1)
    if rank == 0:
        with signalled(preempt, lambda: 1 / 0, exchange), pytest.raises(PreemptedError):
            dist.all_reduce(tensor)
        assert handled
    else:
        come_after_the_signals()
        dist.send(torch.zeros(1), 0, tag=1)
        dist.all_reduce(tensor)
    same(tensor, [2])


@pytest.mark.ranks(2)
def test_ctrl_c_still_ends_a_call_that_has_an_exception_waiting(rank):
    with spare_group() as group:
        if rank == 1:
            come_after_the_signals()
        else:
            with signalled(preempt, lambda: signal.default_int_handler(0, None)), pytest.raises(KeyboardInterrupt):
                dist.barrier(group)
            with refused("abort"):
                dist.barrier(group)


@pytest.mark.ranks(2)
def test_a_handlers_exception_is_not_lost_when_the_call_fails(rank):
    with spare_group() as group:
        if rank == 0:
            with signalled(preempt), pytest.raises(PreemptedError):
                dist.barrier(group)
            with refused("abort"):
                dist.barrier(group)
        else:
            come_after_the_signals()
            group.abort()


def reduce_within(rank, seconds, path):
    store = dist.FileStore(path, -1)
    dist.group.WORLD.set_timeout(timedelta(seconds=seconds))
    tensor = torch.ones(1)
    if rank == 1:
        store.wait(["resumed"])
    work = dist.all_reduce(tensor, async_op=True)
    store.set(f"called {rank}", "")
    work.wait(timedelta(seconds=seconds))
    return tensor.item()


def test_time_spent_suspended_does_not_count_against_a_wait():
    with Job(2) as job:
        store = dist.FileStore(job.store_path, -1)
        job.start(reduce_within, seconds=3, path=job.store_path)
        store.wait(["called 0"])
        time.sleep(0.1)
        for rank in range(2):
            job.signal(rank, signal.SIGSTOP)
        time.sleep(3.5)
        for rank in range(2):
            job.signal(rank, signal.SIGCONT)
        time.sleep(0.3)
        store.set("resumed", "")
        assert job.results() == [2, 2]
