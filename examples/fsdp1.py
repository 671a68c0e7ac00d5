"""FullyShardedDataParallel, the first FSDP. torch has it only for GPUs; one is enough.

torchrun --nproc-per-node 2 examples/fsdp1.py
"""

import torch
from torch import Tensor
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

from common import Block, fit, job, my_batches, network, sgd, weights


def train(device: torch.device) -> dict[str, Tensor]:
    model = FullyShardedDataParallel(
        network(), auto_wrap_policy=ModuleWrapPolicy([Block]), device_id=device, sync_module_states=True
    )
    fit(model, sgd(model), my_batches(device))
    return weights(model)


if __name__ == "__main__":
    with job() as device:
        train(device)
