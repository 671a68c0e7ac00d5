"""DDP's hooks that make collectives in callbacks give the right gradients with many buckets of one size."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook, quantization_hooks
from torch.nn.parallel import DistributedDataParallel

from harness import same
from test_training import gloo

pytestmark = pytest.mark.ranks(2)

HOOKS = {
    "PowerSGD": powerSGD_hook.powerSGD_hook,
    "PowerSGD in float16": default_hooks.fp16_compress_wrapper(powerSGD_hook.powerSGD_hook),
    "quantization": quantization_hooks.quantization_pertensor_hook,
}


def gradients(group, name, hook):
    torch.manual_seed(0)
    layers = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(6)))
    model = DistributedDataParallel(layers, process_group=group, bucket_cap_mb=64 * 64 * 4 / 2**20)
    state = powerSGD_hook.PowerSGDState(group, start_powerSGD_iter=2) if "PowerSGD" in name else group
    model.register_comm_hook(state, hook)
    inputs = torch.Generator().manual_seed(dist.get_rank())
    steps = []
    for _ in range(6):
        model.zero_grad()
        model(torch.randn(4, 64, generator=inputs)).sum().backward()
        steps.append(torch.cat([parameter.grad.flatten() for parameter in model.parameters()]))
    return torch.stack(steps)


@pytest.mark.skipif(torch.cuda.is_available(), reason="torch's PowerSGD takes its tensors to be on the GPU")
@pytest.mark.parametrize("name", HOOKS)
def test_a_hook_equals_gloos_taken_one_bucket_at_a_time(name):
    def one_at_a_time(state, bucket):
        future = HOOKS[name](state, bucket)
        future.wait()
        return future

    same(gradients(dist.group.WORLD, name, HOOKS[name]), gradients(gloo(), name, one_at_a_time))
