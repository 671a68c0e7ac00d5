"""Trains the examples' model with DDP, FSDP2 and a 1F1B pipeline, and prints the median time of each one's steps.

Usage: with_three_trainings.py BACKEND WIDTH [DIRECTORY FOR THE WEIGHTS]
"""

import itertools
import statistics
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_post_hook

sys.path.append(str(Path(__file__).resolve().parents[3] / "examples"))

import common
import ddp
import fsdp2
import pipeline

TRAININGS = {"DDP": (ddp, "defaults"), "FSDP2": (fsdp2, "float32"), "1F1B": (pipeline, "1F1B")}
WARM_UP = 2  # DDP rebuilds its buckets in the second step.


def note_the_end_of_a_step(*_):
    if device.type == "cuda":
        torch.cuda.synchronize()
    step_ends.append(time.perf_counter())


def loaded_cores():
    """Tells which build was timed."""
    return {line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines() if "libgoccl-core" in line}


backend, width, *directory = sys.argv[1:]
common.WIDTH = int(width)
device = common.local_device()
dist.init_process_group(backend)
register_optimizer_step_post_hook(note_the_end_of_a_step)
weights = {}
for name, (example, options) in TRAININGS.items():
    step_ends = []
    weights[name] = {key: value.cpu() for key, value in example.train(device, options).items()}
    median = statistics.median(end - start for start, end in itertools.pairwise(step_ends[WARM_UP:]))
    common.say(f"{name}: median step {1000 * median:.1f} ms")
common.say(f"through {backend}, on {device.type}, with {', '.join(loaded_cores())}")
if directory:
    torch.save(weights, Path(directory[0], f"weights{dist.get_rank()}.pt"))
token = torch.zeros(1, device=device)
dist.all_reduce(token)  # No rank leaves while another is still training.
token.item()
dist.destroy_process_group()
