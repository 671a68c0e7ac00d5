"""Making, splitting and destroying groups."""

import gc
import os
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from harness import Job, join, refused, same


def members(group, device="cpu"):
    """The global ranks in a group, in its order, as a call on it finds them."""
    output = torch.zeros(group.size(), dtype=torch.int64, device=device)
    dist.all_gather_into_tensor(output, torch.tensor([dist.get_rank()], device=device), group)
    return output.tolist()


@pytest.mark.ranks(4)
def test_overlapping_groups(rank, device):
    groups = {ranks: dist.new_group(list(ranks)) for ranks in ((0, 1), (1, 2, 3), (3,), (0, 2))}
    for ranks, group in groups.items():
        if rank in ranks:
            assert members(group, device) == list(ranks)
    for group in groups.values():
        dist.destroy_process_group(group)


@pytest.mark.ranks(2)
def test_groups_advance_independently(rank):
    groups = [dist.new_group(), dist.new_group()]
    tensors = [torch.full((300_000,), rank + 1.0), torch.full((5,), 10.0)]
    for work in [dist.all_reduce(tensors[i], group=groups[i], async_op=True) for i in (rank, 1 - rank)]:
        work.wait()
    same(torch.cat(tensors).unique(), [3, 20])
    for group in groups:
        dist.destroy_process_group(group)


@pytest.mark.ranks(2)
def test_cpu_calls_from_a_thread_race_with_others(rank, device):
    """As when a checkpoint is saved in the background. CPU training needs a second group for that."""
    background = dist.new_group() if device == "cpu" else dist.group.WORLD
    seen = []
    thread = threading.Thread(target=lambda: seen.extend(members(background) for _ in range(200)))
    thread.start()
    for _ in range(200):
        assert members(dist.group.WORLD, device) == [0, 1]
    thread.join()
    assert seen == [[0, 1]] * 200
    if device == "cpu":
        dist.destroy_process_group(background)


@pytest.mark.ranks(5)
def test_split(rank):
    ranks = [0, 3] if rank in (0, 3) else [1, 4]
    group = dist.group.WORLD.split_group(ranks)
    if rank == 2:
        assert group is None
        return
    assert members(group) == ranks
    group.shutdown()


@pytest.mark.ranks(3)
def test_merge(rank):
    halves = [dist.new_group([0, 1]), dist.new_group([2])]
    store = dist.PrefixStore("merge", dist.distributed_c10d._get_default_store())
    merged = halves[rank // 2].merge_remote_group(store, 3, timedelta(seconds=60), "merged")
    assert sorted(members(merged)) == [0, 1, 2]
    assert members(merged)[merged.rank()] == rank
    merged.shutdown()
    dist.destroy_process_group(halves[rank // 2])


def abort_everything_and_start_again(rank, path):
    group = dist.new_group()
    pending = dist.irecv(torch.zeros(1), 1 - rank, group)
    store = dist.distributed_c10d._get_default_store()  # A barrier could be caught by the other rank's abort.
    store.set(f"posted by {rank}", "")
    store.wait([f"posted by {1 - rank}"])
    dist.distributed_c10d._abort_process_group()
    assert not dist.is_initialized()
    with refused("abort"):
        pending.wait()
    join(rank, 2, path)
    assert members(dist.group.WORLD) == [0, 1]


def test_all_groups_can_be_aborted_and_made_again():
    with Job(2) as job:
        job.run(abort_everything_and_start_again, path=job.store_path + "-again")


def use_a_bound_device(rank, device):
    mesh = init_device_mesh(device, (2, 2), mesh_dim_names=("column", "row"))
    assert members(mesh.get_group("row"), device) == [rank // 2 * 2, rank // 2 * 2 + 1]
    assert members(mesh.get_group("column"), device) == [rank % 2, rank % 2 + 2]
    group = dist.new_group([0, 1, 3])
    if rank != 2:
        assert members(group, device) == [0, 1, 3]
    dist.barrier()
    dist.destroy_process_group()


@pytest.mark.gpu
def test_device_id_with_a_mesh_and_a_group_that_omits_a_rank():
    with Job(4, joined=False) as job:
        job.run(join, size=4, path=job.store_path, device="cuda", device_id=torch.device("cuda", 0))
        job.run(use_a_bound_device, device="cuda")


@pytest.mark.ranks(3, env={})
def test_the_paths_of_a_bound_device_need_no_gpu(rank):
    dist.group.WORLD.bound_device_id = torch.device("cuda", 0)
    assert members(dist.split_group(split_ranks=[[0, 2], [1]])) == [[0, 2], [1], [0, 2]][rank]
    group = dist.new_group([0, 1])
    assert rank == 2 or members(group) == [0, 1]


def rejoin(rank, path):
    for _ in range(10):
        join(rank, 3, path)
        assert members(dist.group.WORLD) == [0, 1, 2]
        dist.destroy_process_group()


def test_the_default_group_can_be_made_again_on_one_store():
    with Job(3, joined=False) as job:
        job.run(rejoin, path=job.store_path)


@pytest.mark.ranks(2)
def test_a_destroyed_group_refuses_calls():
    group = dist.new_group()
    work = dist.all_reduce(torch.ones(1), group=group, async_op=True)
    dist.destroy_process_group(group)
    work.wait()
    same(work.result()[0], [2])
    with refused("destroyed"):
        group.allreduce([torch.ones(1)])


@pytest.mark.ranks(2)
def test_destroy_does_not_wait_for_a_receive_that_nobody_answers(rank):
    group = dist.new_group()
    work = dist.irecv(torch.zeros(1), 1, group) if rank == 0 else None
    if rank == 0:
        dist.destroy_process_group(group)
        with refused():
            work.wait()
    dist.barrier()
    if rank == 1:
        dist.destroy_process_group(group)


@pytest.mark.ranks(2, env={})
def test_200_groups_leave_nothing_behind():
    def cycle(times):
        for _ in range(times):
            group = dist.new_group()
            dist.all_reduce(torch.ones(100_000), group=group, async_op=True).get_future().wait()
            dist.destroy_process_group(group)

    def usage():
        gc.collect()
        with open("/proc/self/statm") as statm:
            mebibytes = int(statm.read().split()[1]) * os.sysconf("SC_PAGE_SIZE") >> 20
        return torch.tensor([len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task")), mebibytes])

    cycle(20)
    allowed = usage() + torch.tensor([4, 8, 24])  # Go keeps idle threads and some heap.
    cycle(200)
    deadline = time.monotonic() + 10
    while (usage() > allowed).any():
        assert time.monotonic() < deadline, f"descriptors, threads and MiB are {usage()}, above {allowed}"
        time.sleep(0.1)
