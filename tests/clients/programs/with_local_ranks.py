"""Uses the GPU that LOCAL_RANK names in the ways that torch offers, and has local rank 0 alone write a file."""

import importlib.util
import os
from pathlib import Path

import task
import torch
import torch.distributed as dist
from torch.utils import dlpack

local, workers = int(os.environ["LOCAL_RANK"]), int(os.environ["LOCAL_WORLD_SIZE"])
assert torch.cuda.device_count() == workers  # Before CUDA has started, torch counts in another way.
device = task.own_gpu()
assert (device.index, torch.cuda.device_count()) == (local, workers)
assert len({str(torch.cuda.get_device_properties(index).uuid) for index in range(workers)}) == 1
if importlib.util.find_spec("pynvml") and os.environ["CUDA_VISIBLE_DEVICES"][0].isdigit():
    assert torch.cuda.device_memory_used() > 0  # This asks NVML.
dist.init_process_group("nccl", device_id=device)

images = torch.ones(2, 3, 8, 8, device="cuda")
weight = torch.ones(4, 3, 3, 3, device=device, requires_grad=True)
torch.conv2d(images, weight).sum().backward()
assert weight.grad.device == device
assert weight.grad.unique().item() == 2 * 6 * 6

square = torch.ones(64, 64).pin_memory().to(device, non_blocking=True)
assert (square @ square).to("cuda:0").to(device).unique().item() == 64
assert dlpack.from_dlpack(square).device == device

graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    square += 1
graph.replay()
dist.all_reduce(square)
assert square.unique().item() == 2 * workers

if local == 0:
    with Path("writers").open("a") as file:
        print(dist.get_rank(), file=file)
dist.barrier()
task.report(Path("writers").read_text())
dist.destroy_process_group()
