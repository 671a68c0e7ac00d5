"""FSDP2: each rank keeps a shard of every parameter, and gathers a block's only while it runs.

torchrun --nproc-per-node 2 examples/fsdp2.py
"""

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from common import fit, job, my_batches, network, say, sgd, weights

PRECISIONS = {
    "float32": MixedPrecisionPolicy(),
    "bfloat16": MixedPrecisionPolicy(param_dtype=torch.bfloat16),
    "bfloat16, reduced as float32": MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32),
}


def sharded_network(device: torch.device, precision: str = "float32") -> nn.Module:
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    model = network().to(device)
    for module in (*model, model):
        fully_shard(module, mesh=mesh, mp_policy=PRECISIONS[precision])
    return model


def train(device: torch.device, precision: str) -> dict[str, Tensor]:
    model = sharded_network(device, precision)
    fit(model, sgd(model), my_batches(device))
    return weights(model)


if __name__ == "__main__":
    with job() as device:
        for precision in PRECISIONS:
            say(precision)
            train(device, precision)
