"""DistributedDataParallel for a model that uses other parameters on each rank and at each step.

torchrun --nproc-per-node 2 examples/ddp_unused.py
"""

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from common import fit, job, my_batches, network, sgd, weights


class Branching(nn.Module):
    """Runs one of its blocks, which the batch chooses."""

    def __init__(self) -> None:
        super().__init__()
        self.blocks = network()

    def forward(self, x: Tensor) -> Tensor:
        chosen = int(x[0].argmax()) % len(self.blocks)
        outputs: Tensor = self.blocks[chosen](x)
        return outputs


def train(device: torch.device) -> dict[str, Tensor]:
    model = DistributedDataParallel(Branching().to(device), find_unused_parameters=True)
    fit(model, sgd(model), my_batches(device))
    return weights(model.module)


if __name__ == "__main__":
    with job() as device:
        train(device)
