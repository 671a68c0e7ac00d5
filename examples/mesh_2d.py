"""A 2-D mesh: tensor parallelism within each pair of ranks, and FSDP2 across the pairs.

torchrun --nproc-per-node 4 examples/mesh_2d.py
"""

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from common import batches, fit, job, sgd, weights
from tensor_parallel import sliced_network


def train(device: torch.device) -> dict[str, Tensor]:
    pairs = dist.get_world_size() // 2
    mesh = init_device_mesh(device.type, (pairs, 2), mesh_dim_names=("data", "tensor"))
    model = sliced_network(device, mesh["tensor"])
    for module in (*model, model):
        fully_shard(module, mesh=mesh["data"])
    fit(model, sgd(model), batches(device, mesh.get_local_rank("data"), pairs))
    return weights(model)


if __name__ == "__main__":
    with job() as device:
        train(device)
