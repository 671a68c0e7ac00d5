"""Trains twice with DDP, the second time with two checkpoints, and prints a digest of each result."""

import hashlib
import sys

import torch
import torch.distributed as dist
from torch import nn

import goccl


def train(pauses):
    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(64, 512), nn.ReLU(), nn.Linear(512, 512)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9)
    torch.manual_seed(1 + dist.get_rank())
    for step in range(30):
        if step in pauses:
            goccl.checkpoint.prepare()
            print("prepared", flush=True)
            input()
            goccl.checkpoint.restore()
        inputs = torch.randn(16, 64)
        optimizer.zero_grad()
        (model(inputs) - inputs.repeat(1, 8)).square().mean().backward()
        optimizer.step()
        dist.all_reduce(model.module[0].bias.data, dist.ReduceOp.AVG, group)
    return hashlib.sha256(nn.utils.parameters_to_vector(model.parameters()).detach().numpy().tobytes()).hexdigest()


dist.init_process_group("goccl", f"file://{sys.argv[1]}", rank=int(sys.argv[2]), world_size=int(sys.argv[3]))
group = dist.new_group()
print("weights", train(pauses=()), train(pauses=(10, 20)), flush=True)
dist.destroy_process_group()
