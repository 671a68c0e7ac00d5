"""Asynchronous calls, and their Work."""

import threading
import time
import weakref
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from harness import noise, refused, same, spare_group

pytestmark = pytest.mark.ranks(2)


def until(condition):
    while not condition():  # The harness has the time limit.
        time.sleep(0.002)


def test_calls_advance_while_the_caller_is_elsewhere(rank):
    """Rank 0 makes no call into goccl, and rank 1 cannot finish without its data."""
    store = dist.distributed_c10d._get_default_store()
    tensor = torch.full((4 << 20,), rank + 1.0)
    work = dist.all_reduce(tensor, async_op=True)
    if rank == 1:
        work.wait()
        store.set("advanced", "")
    until(lambda: store.check(["advanced"]) and bool((tensor == 3).all()))
    work.wait()


def test_states(rank, device):
    tensor = torch.tensor([rank + 1.0], device=device)
    dist.all_reduce(tensor.clone())  # A group's first CUDA call may wait for the peers.
    if rank == 0:
        work = dist.all_reduce(tensor, async_op=True)
        assert not work.is_completed()
        with refused("timed out"):
            work.wait(timedelta(milliseconds=20))
        dist.send(torch.zeros(1), 1)
    else:
        dist.recv(torch.zeros(1), 0)
        work = dist.all_reduce(tensor, async_op=True)
    until(work.is_completed)
    assert work.wait(timedelta(seconds=30))
    same(work.result()[0], [3])
    same(work.get_future().wait()[0], [3])
    same(tensor, [3])


@pytest.mark.parametrize("outcome", ["SUCCESS", "TIMEOUT", "COMM_ERROR"])
def test_a_future_tells_how_a_call_ended(rank, device, outcome):
    with spare_group() as group:
        tensor = torch.ones(1, device=device)
        dist.all_reduce(tensor, group=group)
        same(tensor, [2])
        dist.barrier()
        if rank == 0:
            if outcome == "TIMEOUT":
                group.set_timeout(timedelta(seconds=0.5))
            future = dist.all_reduce(tensor, group=group, async_op=True).get_future_result()
            assert outcome == "TIMEOUT" or not future.done()
            if outcome == "COMM_ERROR":
                group.abort()
        dist.barrier()
        if rank == 0:
            assert torch._C._distributed_c10d.WorkResult(future.wait()).name == outcome
        elif outcome == "SUCCESS":
            dist.all_reduce(tensor, group=group)


def test_many_calls_waited_for_in_reverse(rank, device):
    tensors = [torch.full((1 + i * 997,), float(i + rank), device=device) for i in range(100)]
    for work in reversed([dist.all_reduce(tensor, async_op=True) for tensor in tensors]):
        work.wait()
    for i, tensor in enumerate(tensors):
        same(tensor, torch.full((1 + i * 997,), 2.0 * i + 1))


def test_a_callback_may_wait_for_further_calls(rank, device):
    def doubled(tensor):
        return dist.all_reduce(tensor, async_op=True).get_future()

    def twice_more(future):
        [tensor] = doubled(future.value()[0]).wait()
        dist.all_reduce(tensor)
        return tensor + 1

    for step in range(20):
        time.sleep(0.002 * ((step + rank) % 2))  # Each rank in turn is the one whose future is still pending.
        same(doubled(torch.ones(3, device=device)).then(twice_more).wait(), [9, 9, 9])


def test_a_pending_message_holds_up_no_future(rank):
    tensor = torch.zeros(1)
    if rank == 0:
        pending = dist.irecv(tensor, 1).get_future()
    else:
        time.sleep(0.02)
    same(dist.all_reduce(torch.ones(1), async_op=True).get_future().wait()[0], [2])
    dist.barrier()
    if rank == 0:
        same(pending.wait()[0], [5])
    else:
        dist.send(tensor + 5, 0)


def test_a_dropped_call_keeps_its_tensor_until_it_ends(rank):
    if rank == 1:
        dist.recv(torch.zeros(1), 0)
        tensor = torch.ones(1000)
        dist.all_reduce(tensor)
        same(tensor, noise(0, 1000) + 1)
        return
    array = noise(0, 1000).numpy().copy()
    alive = weakref.ref(array)
    dist.all_reduce(torch.from_numpy(array), async_op=True)
    del array
    assert alive() is not None
    dist.send(torch.zeros(1), 1)
    until(lambda: alive() is None)


def test_a_blocked_call_releases_the_gil(rank):
    tensor = torch.ones(1)
    if rank == 0:
        go = threading.Timer(0.05, dist.send, (torch.zeros(1), 1))
        go.start()
        dist.all_reduce(tensor)
        go.join()
    else:
        dist.recv(torch.zeros(1), 0)
        dist.all_reduce(tensor)
    same(tensor, [2])


def test_sequence_numbers_count_collectives():
    with spare_group() as group:
        backend = group._get_backend(torch.device("cpu"))
        assert backend._get_sequence_number_for_group() == 0
        dist.barrier(group)
        dist.all_reduce(torch.ones(1), group=group, async_op=True).wait()
        assert backend._get_sequence_number_for_group() == 2


def test_calls_show_in_the_profiler():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
        dist.all_reduce(torch.ones(2, 3))
        dist.reduce(torch.ones(5), 0, async_op=True).wait()
    events = {event.name: event.input_shapes for event in profile.events() if event.name.startswith("goccl:")}
    assert events == {"goccl:all_reduce": [[2, 3]], "goccl:reduce": [[5]]}, events


def test_functional_collectives(rank, device):
    from torch.distributed import _functional_collectives as functional

    tensor = torch.tensor([rank + 1.0, 10.0], device=device)
    same(functional.all_reduce(tensor, "sum", dist.group.WORLD) + 0, [3, 20])
    same(functional.reduce_scatter_tensor(tensor, "max", 0, dist.group.WORLD) + 0, [[2], [10]][rank])
