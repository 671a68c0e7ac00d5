"""DistributedDataParallel with ZeroRedundancyOptimizer: each rank keeps the momentum of only some parameters.

torchrun --nproc-per-node 2 examples/ddp_zero.py
"""

import torch
from torch import Tensor
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

from common import LEARNING_RATE, MOMENTUM, fit, job, my_batches, network, weights


def train(device: torch.device) -> dict[str, Tensor]:
    model = DistributedDataParallel(network().to(device))
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=LEARNING_RATE, momentum=MOMENTUM)
    fit(model, optimizer, my_batches(device))
    optimizer.consolidate_state_dict(to=0)  # Now rank 0 could save optimizer.state_dict().
    return weights(model.module)


if __name__ == "__main__":
    with job() as device:
        train(device)
