"""DistributedDataParallel when some ranks run out of data before others.

torchrun --nproc-per-node 3 examples/ddp_join.py
"""

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from common import STEPS, fit, job, my_batches, network, sgd, weights


def train(device: torch.device) -> dict[str, Tensor]:
    model = DistributedDataParallel(network().to(device))
    steps = STEPS // (dist.get_world_size() - dist.get_rank())
    # A rank that has finished adds zero gradients. At the end, all take the weights of the one that went furthest.
    with model.join():
        fit(model, sgd(model), my_batches(device)[:steps])
    return weights(model.module)


if __name__ == "__main__":
    with job() as device:
        train(device)
