"""Going on without a lost rank."""

import os
import signal
import socket
import subprocess
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import goccl
from harness import QUIET_ENV, TIMEOUT, Job, refused, same

ABORT = 1


def join_at(rank, port, size):
    dist.init_process_group("goccl", init_method=f"tcp://127.0.0.1:{port}", rank=rank, world_size=size)
    dist.new_group([0, 1])
    dist.barrier()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def members(rank, device="cpu", group=None):
    found = torch.empty(dist.get_world_size(group), dtype=torch.long, device=device)
    dist.all_gather(list(found.split(1)), torch.tensor([rank], device=device), group)
    return found.tolist()


def fail_and_agree(rank):
    with refused("exited"):
        dist.barrier()
    return goccl.failed_ranks()


def shrink(rank, device, excluded, flags=ABORT):
    dist.shrink_group(excluded, shrink_flags=flags)
    assert dist.get_process_group_ranks(dist.group.WORLD) == list(range(dist.get_world_size()))
    assert {kind.type for kind in dist.group.WORLD._device_types} == {"cpu", "cuda"}
    assert members(rank) == members(rank, device) == members(rank, device, dist.new_group())
    return members(rank)


@pytest.mark.parametrize(("victim", "flags"), [(0, ABORT), (2, 0)])
def test_survivors_go_on(device, victim, flags):
    survivors = [rank for rank in range(4) if rank != victim]
    with Job(4, joined=False) as job:
        job.run(join_at, port=free_port(), size=4)  # Rank 0 holds the store.
        job.signal(victim, signal.SIGKILL)
        assert job.run(fail_and_agree, survivors) == [[victim]] * 3
        assert job.run(shrink, survivors, device=device, excluded=[victim], flags=flags) == [survivors] * 3


def fail_to_shrink(rank):
    with refused("rank 1"):
        dist.shrink_group([0], shrink_flags=ABORT)
    return goccl.failed_ranks()


def test_a_second_rank_dies_during_recovery(device):
    with Job(4, device) as job:
        job.signal(0, signal.SIGKILL)
        job.run(fail_and_agree, [1, 2, 3])
        job.start(fail_to_shrink, [2, 3])
        job.signal(1, signal.SIGKILL)
        assert job.results([2, 3]) == [[0, 1]] * 2
        assert job.run(shrink, [2, 3], device=device, excluded=[0, 1]) == [[2, 3]] * 2


def find_no_majority(rank, excluded):
    with refused("majority"):
        goccl.failed_ranks()
    with refused("majority"):
        dist.shrink_group(excluded, shrink_flags=ABORT)
    return goccl.failed_ranks(quorum=False)


def list_failed(rank):
    return goccl.failed_ranks()


@pytest.mark.parametrize("silent", [0, 1])
def test_of_two_halves_the_lower_goes_on_unless_the_other_insists(device, silent):
    survivor = 1 - silent
    with Job(2, device, env={"GOCCL_HEARTBEAT_TIMEOUT": "2"}) as job:
        job.signal(silent, signal.SIGSTOP)
        if survivor == 0:
            assert job.run(list_failed, [survivor]) == [[silent]]
        else:
            assert job.run(find_no_majority, [survivor], excluded=[silent]) == [[silent]]
        assert job.run(shrink, [survivor], device=device, excluded=[silent]) == [[survivor]]


_communicators = []  # Of a rank's process, from one function to the next.


def make_id(rank):
    return goccl.get_unique_id()


def make_communicator(rank, unique_id):
    _communicators.append(goccl.Communicator.init(2, rank, unique_id))


def go_on_alone(rank):
    (comm,) = _communicators
    for attempt in (comm.failed_ranks, lambda: comm.shrink([0])):
        with pytest.raises(goccl.Error, match="majority"):
            attempt()
    return comm.shrink(comm.failed_ranks(quorum=False)).nranks


def test_a_communicator_needs_a_majority_too():
    with Job(2, env={"GOCCL_HEARTBEAT_TIMEOUT": "2"}, joined=False) as job:
        job.run(make_communicator, unique_id=job.run(make_id, [0])[0])
        job.signal(0, signal.SIGSTOP)
        assert job.run(go_on_alone, [1]) == [1]


def shrink_a_subgroup(rank):
    group = dist.new_group([1, 2, 3])
    if rank in (1, 3):
        group = dist.shrink_group([1], group)
        assert dist.get_process_group_ranks(group) == members(rank, group=group) == [1, 3]
        tensor = torch.tensor([rank])
        dist.broadcast(tensor, src=3, group=group)
        same(tensor, [3])
    dist.barrier()
    assert goccl.failed_ranks() == []


def test_a_subgroup_shrinks_by_its_own_ranks():
    with Job(4) as job:
        job.run(shrink_a_subgroup)


def get_reconfigure_handle(rank):
    if not dist.is_initialized():
        dist.init_process_group("goccl", store=dist.HashStore(), rank=rank, world_size=3, enable_reconfigure=True)
        with refused("until it is reconfigured"):
            dist.barrier()
    return dist.distributed_c10d._get_reconfigure_handle()


def reconfigure(rank, handles):
    dist.distributed_c10d._reconfigure(hash(tuple(handles)), handles).wait()
    with refused("serves once"):
        dist.distributed_c10d._reconfigure(0, handles)
    return dist.get_rank(), members(rank)


@pytest.mark.skipif(not hasattr(dist.distributed_c10d, "_reconfigure"), reason="this torch cannot reconfigure")
def test_reconfiguring_drops_and_adds_ranks():
    with Job(3, joined=False) as job:
        assert job.run(reconfigure, [0, 1], handles=job.run(get_reconfigure_handle, [0, 1])) == [
            (0, [0, 1]),
            (1, [0, 1]),
        ]
        job.signal(0, signal.SIGKILL)
        assert job.run(reconfigure, [1, 2], handles=job.run(get_reconfigure_handle, [2, 1])) == [
            (1, [2, 1]),
            (0, [2, 1]),
        ]
        (_, first), (_, second) = job.run(reconfigure, [1, 2], handles=set(job.run(get_reconfigure_handle, [1, 2])))
        assert first == second and sorted(first) == [1, 2]


def signal_round_a_ring(rank):
    window, own, size = dist.group.WORLD.new_window(), dist.get_rank(), dist.get_world_size()
    window.signal((own + 1) % size, False)
    window.wait_signal((own - 1) % size, True).wait(timedelta(seconds=TIMEOUT / 2))


@pytest.mark.skipif(
    not (hasattr(dist.distributed_c10d, "_reconfigure") and hasattr(dist.ProcessGroup, "new_window")),
    reason="this torch cannot reconfigure, or has no windows",
)
def test_a_newcomers_windows_match_those_of_a_rank_that_had_some():
    with Job(2, joined=False) as job:
        for ranks in ([0], [0, 1]):
            job.run(reconfigure, ranks, handles=job.run(get_reconfigure_handle, ranks))
            job.run(signal_round_a_ring, ranks)


RESTARTED = """
import os, torch, torch.distributed as dist, goccl
dist.init_process_group("goccl")
dist.barrier()
if dist.get_rank() == int(os.environ["TORCHELASTIC_RESTART_COUNT"]) == 0:
    os.kill(os.getpid(), 9)
total = torch.ones(1)
dist.all_reduce(total)
os.write(1, f"total {total.item()}\\n".encode())
"""


def test_torchrun_restarts_a_job():
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--max-restarts=1"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command += ["--no-python", sys.executable, "-c", RESTARTED]
    result = subprocess.run(
        command, env=os.environ | QUIET_ENV, capture_output=True, text=True, timeout=2 * TIMEOUT, check=False
    )
    assert (result.returncode, result.stdout) == (0, "total 2.0\n" * 2), result.stderr
