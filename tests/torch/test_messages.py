"""Sends and receives."""

import gc
import os
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from harness import noise, refused, same, spare_group


@pytest.mark.ranks(2, 3)
def test_a_message_travels_down_a_chain(rank, size, device):
    for count in (0, 1, 300_001):
        tensor = noise(rank, count).to(device)
        if rank > 0:
            assert dist.recv(tensor, rank - 1) == rank - 1
        if rank < size - 1:
            dist.send(tensor, rank + 1)
        same(tensor, noise(0, count))


@pytest.mark.ranks(1, 2, 3, 5)
def test_a_batch_passes_around_a_ring(rank, size, device):
    for count in (5, 1_000_003):
        after, before = (rank + 1) % size, (rank - 1) % size
        received = torch.zeros(count, 2, device=device)
        batch = [
            dist.P2POp(dist.isend, noise(rank, count).to(device), after),
            dist.P2POp(dist.irecv, received[:, 1], before),
        ]
        for work in dist.batch_isend_irecv(batch):
            work.wait()
        same(received[:, 1], noise(before, count))
        assert not received[:, 0].any()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("count", [4, 300_000])
def test_tags_pick_their_messages(rank, device, count):
    if rank == 0:
        for work in [dist.isend(noise(tag, count).to(device), 1, tag=tag) for tag in (7, 3)]:
            work.wait()
        return
    for tag in (3, 7):
        tensor = torch.zeros(count, device=device)
        dist.recv(tensor, 0, tag=tag)
        same(tensor, noise(tag, count))


@pytest.mark.ranks(2, 5)
def test_receive_from_any_rank(rank, size):
    if rank > 0:
        dist.send(torch.tensor([10 * rank]), 0, tag=4)
        return
    sources = []
    for _ in range(size - 1):
        tensor = torch.tensor([0])
        sources.append(dist.recv(tensor, tag=4))
        same(tensor, [10 * sources[-1]])
    assert sorted(sources) == list(range(1, size))


@pytest.mark.ranks(2)
def test_small_messages_may_cross(rank):
    dist.send(noise(rank, 256), 1 - rank)
    tensor = torch.zeros(256)
    dist.recv(tensor, 1 - rank)
    same(tensor, noise(1 - rank, 256))


@pytest.mark.ranks(2)
def test_a_dropped_isend_arrives_whole(rank, device):
    count = 1 << 20
    if rank == 0:
        dist.isend(noise(1, count).to(device), 1)
        gc.collect()
        reusers = [torch.zeros(count, device=device) for _ in range(4)]
    dist.barrier()
    if rank == 1:
        tensor = torch.zeros(count, device=device)
        dist.recv(tensor, 0)
        same(tensor, noise(1, count))
    dist.barrier()
    assert rank == 1 or not any(reuser.any() for reuser in reusers)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("step", [1, 2], ids=["contiguous", "strided"])
def test_waiting_for_the_last_of_a_peers_messages_waits_for_all(rank, device, step):
    count = 5000
    if rank == 0:
        dist.barrier()
        for value in range(3):
            dist.send(noise(value, count).to(device), 1)
        return
    tensors = [torch.zeros(count * step, device=device)[::step] for _ in range(3)]
    works = [dist.irecv(tensor, 0) for tensor in tensors]
    dist.barrier()
    works[-1].wait()
    same(torch.stack(tensors), torch.stack([noise(value, count) for value in range(3)]))


@pytest.mark.ranks(2)
def test_a_strided_receive_lands_though_nobody_waits_for_it(rank, device):
    sent = noise(0, 100).to(device)
    tensor = torch.zeros(200, device=device)[::2]
    work = dist.isend(sent, 1) if rank == 0 else dist.irecv(tensor, 0)
    deadline = time.monotonic() + 30
    while rank == 1 and not tensor.equal(sent):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    work.wait()


@pytest.mark.ranks(2)
def test_a_message_has_a_future(rank, device):
    tensor = noise(rank, 6, 2).to(device)
    work = dist.isend(tensor[:, 0], 1) if rank == 0 else dist.irecv(tensor[:, 0], 0)
    [result] = work.get_future().wait()
    same(result, noise(0, 6, 2)[:, 0])


@pytest.mark.ranks(2)
def test_a_posted_receive_is_timed_only_while_someone_waits(rank):
    with spare_group() as group:
        group._get_backend(torch.device("cpu"))._set_default_timeout(timedelta(seconds=0.3))
        value = torch.tensor([rank])
        if rank == 0:
            work = dist.irecv(value, 1, group)
            time.sleep(1)
        dist.barrier()
        if rank == 1:
            dist.isend(value, 0, group).wait()
        dist.barrier()
        if rank == 0:
            work.wait()
            same(value, [1])
            with refused("timed out"):
                dist.irecv(value, 1, group).wait()


@pytest.mark.ranks(2)
def test_many_pending_futures_share_a_few_threads(rank):
    values = torch.arange(200) * rank
    if rank == 0:
        before = len(os.listdir("/proc/self/task"))
        futures = [dist.irecv(value, 1, tag=tag).get_future() for tag, value in enumerate(values.split(1))]
        time.sleep(0.3)
        assert len(os.listdir("/proc/self/task")) < before + 30
    dist.barrier()
    for tag in reversed(range(200)):  # Each must complete while all the earlier ones are pending.
        if rank == 1:
            dist.send(values[tag : tag + 1], 0, tag=tag)
        else:
            futures[tag].wait()
        if tag % 50 == 0:
            dist.barrier()
    same(values, torch.arange(200))
