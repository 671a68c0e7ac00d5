"""Trains with DDP, checks that the loss fell and the ranks agree, and prints a digest of the weights."""

import hashlib
import sys

import torch
import torch.distributed as dist
from torch import nn

import goccl  # noqa: F401

dist.init_process_group("goccl", init_method=sys.argv[1])
print("joined", flush=True)
torch.manual_seed(0)
model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(64, 512), nn.ReLU(), nn.Linear(512, 512)))
optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9)
torch.manual_seed(1 + dist.get_rank())
losses = []
for _ in range(int(sys.argv[2])):
    inputs = torch.randn(16, 64)
    loss = (model(inputs) - inputs.repeat(1, 8)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
assert losses[-1] < losses[0] / 2, losses

weights = nn.utils.parameters_to_vector(model.parameters()).detach()
digests = [None] * dist.get_world_size()
dist.all_gather_object(digests, hashlib.sha256(weights.numpy().tobytes()).hexdigest(), dist.new_group())
assert len(set(digests)) == 1
if sys.argv[1].startswith("goccl:"):  # The store has no password.
    store = dist.distributed_c10d._get_default_store().underlying_store
    assert not [key for key in store.list_keys() if "goccl/v2/" in key]
if dist.get_rank() == 0:
    print("weights", digests[0], flush=True)
dist.destroy_process_group()
