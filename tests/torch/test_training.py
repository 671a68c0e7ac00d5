"""DistributedDataParallel, against Gloo and against one process."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

from harness import noise, same_bits

ROWS = 30  # Two and three ranks both divide it.


@functools.cache
def gloo():
    """Never destroyed: Gloo aborts the process if one of its callbacks holds the last reference to its group."""
    return dist.new_group(backend="gloo")


def network(seed, device="cpu"):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(16, 96), nn.Tanh(), nn.Linear(96, 96), nn.Tanh(), nn.Linear(96, 4)).to(device)


def train(model, rank=0, size=1, steps=50):
    device = next(model.parameters()).device
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    for step in range(steps):
        inputs = noise(step, ROWS, 16).chunk(size)[rank].to(device)
        optimizer.zero_grad()
        nn.functional.mse_loss(model(inputs), inputs[:, :4].sin()).backward()
        optimizer.step()
    return nn.utils.parameters_to_vector(model.parameters()).detach()


def assert_ranks_agree(weights):
    first = weights.clone()
    dist.broadcast(first, 0)
    same_bits(weights, first)


@pytest.mark.ranks(2)
def test_weights_equal_gloos_bit_for_bit(rank, size):
    ours, theirs = (
        train(DistributedDataParallel(network(rank), process_group=group, bucket_cap_mb=0.01), rank, size)
        for group in (None, gloo())
    )
    same_bits(ours, theirs)


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize(
    "options",
    [{}, {"bucket_cap_mb": 0.01, "gradient_as_bucket_view": True}, {"find_unused_parameters": True}],
    ids=["plain", "small buckets", "unused"],
)
def test_weights_match_one_process(rank, size, device, options):
    # Each rank starts from other weights, so DDP's first broadcast matters too.
    weights = train(DistributedDataParallel(network(rank, device), **options), rank, size)
    torch.testing.assert_close(weights, train(network(0, device)), rtol=1e-4, atol=1e-5)
    assert_ranks_agree(weights)


@pytest.mark.ranks(2)
def test_powersgd_equals_gloos(rank, size):
    def compressed(group):
        model = DistributedDataParallel(network(0), process_group=group)
        state = powerSGD_hook.PowerSGDState(group, matrix_approximation_rank=2, start_powerSGD_iter=2)
        model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
        return train(model, rank, size, steps=10)

    same_bits(compressed(None), compressed(gloo()))


@pytest.mark.ranks(3)
def test_sparse_gradients(rank, size):
    torch.manual_seed(0)
    alone = nn.Embedding(10, 3, sparse=True)
    shared = DistributedDataParallel(copy.deepcopy(alone))
    tokens = torch.tensor([[1, 2], [2, 2], [7, 1]])
    (alone(tokens).square().sum() / size).backward()
    shared(tokens[rank]).square().sum().backward()
    torch.testing.assert_close(shared.module.weight.grad.to_dense(), alone.weight.grad.to_dense())


@pytest.mark.ranks(2, 3)
def test_fsdp2_matches_one_process(rank, size, device):
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import fully_shard

    mesh = DeviceMesh.from_group(dist.group.WORLD, device)
    sharded, alone = network(0, device), network(0, device)
    for module in (sharded[0], sharded[2], sharded):
        fully_shard(module, mesh=mesh)
    inputs = noise(0, ROWS, 16).to(device)
    alone(inputs).square().mean().backward()
    sharded(inputs.chunk(size)[rank]).square().mean().backward()
    for ours, theirs in zip(sharded.parameters(), alone.parameters(), strict=True):
        torch.testing.assert_close(ours.grad.full_tensor(), theirs.grad)
