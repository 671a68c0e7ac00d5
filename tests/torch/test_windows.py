"""torch's one-sided windows, and suspending a group."""

import pytest
import torch
import torch.distributed as dist

from harness import refused, same, spare_group

HAS_WINDOWS = hasattr(dist.ProcessGroup, "new_window")
needs_windows = pytest.mark.skipif(not HAS_WINDOWS, reason="this torch has no windows")


def devices(supported):
    """`make test-gpu` counts a skip as a failure, so the CUDA case exists only where torch has the feature."""
    return pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)][: 1 + supported])


@needs_windows
@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("asynchronous", [False, True])
@devices(HAS_WINDOWS)
def test_puts_arrive_before_their_signal(rank, size, asynchronous, device):
    memory, left, right = torch.zeros(3, 100_000, device=device), (rank - 1) % size, (rank + 1) % size
    window, other = dist.group.WORLD.new_window(memory), dist.group.WORLD.new_window()
    other.signal(right, False)
    for work in [
        window.put(torch.full((200_000,), rank + 1.0, device=device)[::2], right, 100_000, asynchronous),
        window.signal(right, asynchronous),
        window.wait_signal(left, asynchronous),
    ]:
        work.wait()
    same(memory, torch.tensor([[0], [left + 1.0], [0]], device=device).expand(3, 100_000))
    other.wait_signal(left, False)
    dist.barrier()
    window.put(torch.full((300_000,), 7.0, device=device), right, 0, asynchronous)
    window.tensor_deregister()
    same(memory, torch.full_like(memory, 7))


@needs_windows
@pytest.mark.ranks(2)
def test_bad_puts_are_refused():
    window = dist.group.WORLD.new_window()
    with refused("no tensor"):
        window.put(torch.ones(1), 0, 0, False)
    with refused("contiguous"):
        window.tensor_register(torch.zeros(8)[::2])
    window.tensor_register(torch.zeros(4))
    for offset in (-1, 4, 2**62):
        with refused("outside the window"):
            window.put(torch.ones(1), 0, offset, False)
    with refused("Double"):
        window.put(torch.ones(1).double(), 0, 0, False)
    window.tensor_deregister()


@needs_windows
@pytest.mark.ranks(2)
def test_one_rank_can_try_again_to_make_a_window(rank):
    if rank == 0:
        with refused("contiguous"):
            dist.group.WORLD.new_window(torch.zeros(8)[::2])
    memory = torch.zeros(1)
    window = dist.group.WORLD.new_window(memory)
    window.put(torch.ones(1), 1 - rank, 0, False)
    window.signal(1 - rank, False)
    window.wait_signal(1 - rank, False)
    same(memory, [1])
    window.tensor_deregister()


CAN_SUSPEND = hasattr(torch._C._distributed_c10d.Backend, "suspend")


@pytest.mark.skipif(not CAN_SUSPEND, reason="this torch cannot suspend")
@devices(CAN_SUSPEND)
@pytest.mark.ranks(2)
def test_a_suspended_group_refuses_calls_until_it_is_resumed(device):
    with spare_group() as group:
        backend, values = group._get_backend(torch.device(device)), torch.ones(4, device=device)
        work = dist.all_reduce(values, group=group, async_op=True)
        backend.suspend()
        assert backend.memory_stats()["suspended"] == 1
        with refused("suspended"):
            dist.all_reduce(values, group=group)
        backend.resume()
        work.wait()
        dist.all_reduce(values, group=group)
        same(values, [4] * 4)
