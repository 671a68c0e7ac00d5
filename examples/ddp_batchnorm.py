"""SyncBatchNorm, which normalises over the batches of all ranks. torch has it only for GPUs; one is enough.

torchrun --nproc-per-node 2 examples/ddp_batchnorm.py
"""

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from common import WIDTH, fit, job, my_batches, network, sgd, weights


def normalised_network() -> nn.Sequential:
    return network().insert(2, nn.BatchNorm1d(WIDTH))


def train(device: torch.device) -> dict[str, Tensor]:
    model = DistributedDataParallel(nn.SyncBatchNorm.convert_sync_batchnorm(normalised_network()).to(device))
    fit(model, sgd(model), my_batches(device))
    return weights(model.module)


if __name__ == "__main__":
    with job() as device:
        train(device)
