"""Pipeline parallelism: each rank holds some of the blocks, and micro-batches flow through them.

torchrun --nproc-per-node 4 examples/pipeline.py
"""

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe

from common import BLOCKS, batches, error, job, network, sgd, summary, weights

MICRO_BATCHES = 6
SCHEDULES = {"GPipe": ScheduleGPipe, "1F1B": Schedule1F1B}


def train(device: torch.device, name: str) -> dict[str, Tensor]:
    rank, size = dist.get_rank(), dist.get_world_size()
    blocks = network()[rank * BLOCKS // size : (rank + 1) * BLOCKS // size].to(device)
    stage = PipelineStage(blocks, rank, size, device)
    schedule = SCHEDULES[name](stage, MICRO_BATCHES, loss_fn=error)
    optimizer = sgd(blocks)
    losses = []
    for inputs, targets in batches(device):
        optimizer.zero_grad()
        if stage.is_first:
            schedule.step(inputs)
        elif stage.is_last:
            micro_losses: list[Tensor] = []
            schedule.step(target=targets, losses=micro_losses)
            losses.append(torch.stack(micro_losses).detach().mean())
        else:
            schedule.step()
        optimizer.step()
    if stage.is_last:
        print(f"{name}: {summary(losses)}", flush=True)
    return weights(blocks)


if __name__ == "__main__":
    with job() as device:
        for name in SCHEDULES:
            train(device, name)
