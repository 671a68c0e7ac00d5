"""Tensor parallelism with DTensor: every rank sees the whole batch, and holds a slice of each matrix.

torchrun --nproc-per-node 2 examples/tensor_parallel.py
"""

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from common import batches, fit, job, network, sgd, weights


def sliced_network(device: torch.device, mesh: DeviceMesh) -> nn.Sequential:
    model = network().to(device)
    for block in model:
        parallelize_module(block, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
    return model


def train(device: torch.device) -> dict[str, Tensor]:
    model = sliced_network(device, init_device_mesh(device.type, (dist.get_world_size(),)))
    fit(model, sgd(model), batches(device))
    return weights(model)


if __name__ == "__main__":
    with job() as device:
        train(device)
