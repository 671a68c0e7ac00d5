"""Bad arguments, and ranks that disagree."""

import subprocess
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

from harness import BLOCKING_WAIT, refused, same, spare_group


def raise_pending_failure(group, device):
    """Raises a failure that the call before did not have to report itself."""
    if device == "cuda":
        torch.cuda.synchronize()
    for _ in range(2):
        dist.all_reduce(torch.zeros(3, dtype=torch.int8, device=device), group=group, async_op=True).wait(
            timedelta(seconds=20)
        )


@pytest.mark.ranks(2)
@pytest.mark.parametrize("async_op", [False, True])
def test_bad_arguments_leave_the_group_usable(rank, device, async_op):
    def zeros(*shape, dtype=torch.float32):
        return torch.zeros(shape, dtype=dtype, device=device)

    mistakes = [
        ("root", dist.broadcast, zeros(1), None, None),
        ("float32", dist.all_reduce, zeros(1), ReduceOp.BAND),
        ("bool", dist.all_reduce, zeros(1, dtype=torch.bool), ReduceOp.AVG),
        ("cannot reduce.*fnuz", dist.all_reduce, zeros(1, dtype=torch.uint8).view(torch.float8_e4m3fnuz)),
        ("share memory", dist.all_reduce, zeros(1).expand(3)),
        ("3 tensors for 2 ranks", dist.all_gather, [zeros(1)] * 3, zeros(1)),
        ("5", dist.all_gather_into_tensor, zeros(5), zeros(2)),
        ("int32", dist.all_gather_into_tensor, zeros(4, dtype=torch.int32), zeros(2)),
        ("5", dist.reduce_scatter_tensor, zeros(2), zeros(5)),
        ("3 rows equally", dist.all_to_all_single, zeros(3, 2), zeros(3, 2)),
        ("split sizes", dist.all_to_all_single, zeros(4), zeros(4), [2, 2], [5, -1]),
        ("split sizes", dist.all_to_all_single, zeros(4), zeros(4), [1, 1], [2, 2]),
        ("only SUM", dist.all_reduce, zeros(2).to_sparse(), ReduceOp.MAX),
    ]
    freed = zeros(4)
    freed.untyped_storage().resize_(0)
    mistakes.append(("storage", dist.all_reduce, freed))
    if device == "cuda":
        mistakes.append(("both", dist.all_gather, [zeros(1), torch.zeros(1)], zeros(1)))

    if rank == 0:  # Alone: a refused call must not count as one.
        for cause, operation, *arguments in mistakes:
            with refused(cause):
                operation(*arguments, async_op=async_op, **({"group_src": 2} if cause == "root" else {}))
        with refused("7"):
            dist.group.WORLD.send([zeros(1)], 7, 0)
    tensor = zeros(2) + 1
    dist.all_reduce(tensor)
    same(tensor, [2, 2])


def reduces(count=4, dtype=torch.float32, op="SUM"):
    return lambda t, group: dist.all_reduce(t(count, dtype), getattr(ReduceOp, op), group)


def broadcasts(root):
    return lambda t, group: dist.broadcast(t(4), root, group)


def exchanges(outputs, inputs):
    return lambda t, group: dist.all_to_all_single(t(sum(outputs)), t(sum(inputs)), outputs, inputs, group)


def sends(count):
    return lambda t, group: dist.send(t(count), 1, group)


def receives(count):
    return lambda t, group: dist.recv(t(count), 0, group)


# Rank 0's call, rank 1's, and what the error must show of each.
DISAGREEMENTS = {
    "counts": (reduces(4), reduces(8), "count=4", "count=8"),
    "none and some": (reduces(0), reduces(4), "count=0", "count=4"),
    "small and large": (reduces(4), reduces(1 << 20), "count=4", "count=1048576"),
    "types": (reduces(), reduces(dtype=torch.int32), "float32", "int32"),
    "operators": (reduces(), reduces(op="MAX"), "sum", "max"),
    "each is root": (broadcasts(0), broadcasts(1), "root=0", "root=1"),
    "neither is root": (broadcasts(1), broadcasts(0), "root=1", "root=0"),
    "operations": (broadcasts(0), reduces(), "Broadcast", "AllReduce"),
    "a skipped call": (reduces(), lambda t, group: None, "count=4", "count=3"),
    "long send": (sends(8), receives(4), "Send.count=8", "Recv.count=4"),
    "short send": (sends(4), receives(8), "Send.count=4", "Recv.count=8"),
    "splits": (exchanges([1, 2], [1, 5]), exchanges([3, 1], [2, 1]), "AllToAll", "AllToAll"),
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", DISAGREEMENTS)
def test_ranks_that_disagree_see_both_calls(rank, device, name):
    fences = []

    def fenced(count, dtype=torch.float32):
        memory = torch.full((count + 32,), 77, dtype=dtype, device=device)
        fences.extend((memory[:16], memory[-16:]))
        return memory[16:-16].fill_(1)

    *calls, shown_by_0, shown_by_1 = DISAGREEMENTS[name]
    with spare_group(BLOCKING_WAIT) as group, refused("disagree", f"rank 0: .*{shown_by_0}", f"rank 1: .*{shown_by_1}"):
        calls[rank](fenced, group)
        raise_pending_failure(group, device)
    for fence in fences:
        same(fence, [77] * 16)


@pytest.mark.ranks(5)
def test_every_rank_hears_of_one_that_differs(rank, device):
    with spare_group(BLOCKING_WAIT) as group, refused("rank 3: Broadcast", r"rank \d: AllReduce"):
        (broadcasts(3) if rank == 3 else reduces())(lambda n, *_: torch.zeros(n, device=device), group)
        raise_pending_failure(group, device)


@pytest.mark.ranks(2)
def test_a_failure_shows_in_work_and_in_later_calls(rank, device):
    with spare_group() as group:
        first = torch.zeros(1, device=device)
        dist.all_reduce(first, group=group)
        same(first, [0])  # If it were still on its stream at the failure, it would trap.
        tensor = torch.zeros(4 + rank, device=device)
        work = dist.all_reduce(tensor, group=group, async_op=True) if rank == 0 else None
        dist.barrier()
        with refused("disagree"):  # The later rank may learn of it as it calls.
            (work or dist.all_reduce(tensor, group=group, async_op=True)).wait(timedelta(seconds=20))
        if rank == 0:
            assert work.is_completed()
            with pytest.raises(RuntimeError, match="disagree"):
                work.get_future().wait()
        with refused("disagree"):
            dist.barrier(group)
    if rank == 0:  # The failure outlasts the group.
        with refused("disagree"):
            work.wait()


@pytest.mark.ranks(2)
def test_sparse_shapes_that_differ(rank):
    with refused("shape of a sparse tensor", r"\[3\]", r"\[4\]"):
        dist.all_reduce(torch.ones(3 + rank).to_sparse())


@pytest.mark.ranks(2)
def test_large_messages_that_cross_are_a_cycle(rank):
    large = torch.zeros(16 << 20)
    with spare_group() as group, refused("cycle", "Send.*to=0", "Send.*to=1"):
        group._get_backend(torch.device("cpu"))._set_default_timeout(timedelta(seconds=1))
        dist.send(large, 1 - rank, group)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("mistake", ["tensor", "tag"])
def test_a_failed_batch_does_not_swallow_later_calls(rank, device, mistake):
    tensor = torch.ones(2, device=device)
    bad = {"tensor": tensor[:1].expand(2), "tag": 0} if mistake == "tensor" else {"tensor": tensor, "tag": None}
    with pytest.raises((dist.DistBackendError, TypeError)):
        dist.batch_isend_irecv([dist.P2POp(dist.isend, tensor, 1 - rank), dist.P2POp(dist.irecv, peer=1 - rank, **bad)])
    dist.all_reduce(tensor)
    dist.broadcast(tensor.add_(rank), 1)
    same(tensor, [3, 3])


def test_a_coalescing_manager_that_was_imported_first_drops_a_failed_batch():
    """Megatron imports it by name, before any group exists."""
    program = """
import contextlib, torch, torch.distributed as dist
from torch.distributed import _coalescing_manager
import goccl
dist.init_process_group("goccl", store=dist.HashStore(), rank=0, world_size=1)
with contextlib.suppress(KeyError), _coalescing_manager():
    raise KeyError
output = torch.zeros(1)
dist.all_gather_into_tensor(output, torch.ones(1))
assert output.item() == 1
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=120)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("async_op", [False, True])
def test_inputs_may_overlap_outputs(rank, device, async_op):
    def run(operation, *arguments):
        data.copy_(torch.arange(4) + 10 * rank)
        work = operation(*arguments, async_op=async_op)
        if work:
            work.wait()
        return data

    data, backend = torch.empty(4, device=device), dist.group.WORLD._get_backend(torch.device("cpu"))
    before = backend._get_sequence_number_for_group()
    same(run(dist.reduce_scatter_tensor, data[:2], data)[:2], [10 + 4 * rank, 12 + 4 * rank])
    same(run(dist.all_gather_into_tensor, data, data[:2]), [0, 1, 10, 11])
    same(run(dist.scatter, data, [data, data] if rank == 0 else None, 0), [0, 1, 2, 3])
    assert backend._get_sequence_number_for_group() == before + 3
