"""Collectives inside the CUDA graphs of torch.compile(mode="reduce-overhead")."""

import task
import torch
import torch.distributed as dist
from torch._dynamo.utils import counters
from torch.distributed import _functional_collectives as functional

device = task.own_gpu()
dist.init_process_group("nccl", device_id=device)
rank, size = dist.get_rank(), dist.get_world_size()


@torch.compile(mode="reduce-overhead", fullgraph=True)
def step(x):
    return functional.all_reduce(2 * x, "sum", dist.group.WORLD) + 1


results = [step(torch.full((1000,), float(i + rank), device=device)).unique().item() for i in range(6)]
assert not counters["inductor"]["cudagraph_skips"]
task.report(results)
torch.compiler.reset()
dist.destroy_process_group()
