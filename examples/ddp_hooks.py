"""DistributedDataParallel with compressed gradients: as float16, as bfloat16, and at low rank with PowerSGD.

torchrun --nproc-per-node 2 examples/ddp_hooks.py
"""

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

from common import fit, job, my_batches, network, say, sgd, weights


def fp16(model: DistributedDataParallel) -> None:
    model.register_comm_hook(None, default_hooks.fp16_compress_hook)


def bf16(model: DistributedDataParallel) -> None:
    # A torch that was built without NCCL refuses this hook by its name, so it goes by another.
    def hook(group: dist.ProcessGroup, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
        return default_hooks.bf16_compress_hook(group, bucket)

    model.register_comm_hook(model.process_group, hook)


def powersgd(model: DistributedDataParallel) -> None:
    state = PowerSGDState(model.process_group, matrix_approximation_rank=4, start_powerSGD_iter=2)
    model.register_comm_hook(state, powerSGD_hook)


HOOKS = {"fp16": fp16, "bf16": bf16, "PowerSGD": powersgd}


def train(device: torch.device, hook: str) -> dict[str, Tensor]:
    model = DistributedDataParallel(network().to(device), bucket_cap_mb=25)
    HOOKS[hook](model)
    fit(model, sgd(model), my_batches(device))
    return weights(model.module)


if __name__ == "__main__":
    with job() as device:
        for hook in HOOKS:
            say(hook)
            train(device, hook)
