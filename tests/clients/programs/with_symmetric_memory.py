"""torch's symmetric memory, with its NCCL backend."""

import json
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory as symmetric

COUNT = 4096
device = torch.device("cuda", 0)
torch.cuda.set_device(device)
dist.init_process_group("nccl", device_id=device)
symmetric.set_backend("NCCL")
rank, size, group = dist.get_rank(), dist.get_world_size(), dist.group.WORLD.group_name
dist.all_reduce(torch.ones(1, device=device))
tensor = symmetric.empty(COUNT, dtype=torch.float32, device=device)
handle = symmetric.rendezvous(tensor, group=group)
results = {}


def begin():
    """Rank r holds r + 1, and nobody is still reading or writing."""
    for _ in range(2):
        torch.cuda.synchronize()
        dist.barrier()
        tensor.fill_(rank + 1)
    torch.cuda.synchronize()
    dist.barrier()


def note(name, values):
    results[name] = values.unique().tolist()


begin()
note("peer buffer", handle.get_buffer(size - 1, (COUNT,), torch.float32).clone())
note("one-shot all-reduce", torch.ops.symm_mem.one_shot_all_reduce(tensor, "sum", group))
begin()
dist.all_reduce(tensor)
note("all-reduce", tensor)
begin()
if rank == 1:
    torch.ops.symm_mem.nccl_put_with_signal(tensor, 5, 0)
elif rank == 0:
    torch.ops.symm_mem.nccl_wait_for_signal(tensor, 5)
note("put with signal", tensor)
begin()
if rank == 0:
    torch.ops.symm_mem.nccl_get(tensor, size - 1)
note("get", tensor)
begin()
dist.destroy_process_group()
if rank == 0:
    Path("result.json").write_text(json.dumps(results))
