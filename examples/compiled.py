"""Functional collectives under torch.compile: a sharded, clipped SGD update as one graph.

torchrun --nproc-per-node 2 examples/compiled.py
"""

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives
from torch import Tensor
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from common import LEARNING_RATE, error, job, my_batches, network, say, summary, weights

MAX_NORM = 1.0


@torch.compile(fullgraph=True)
def updated(shard: Tensor, gradients: Tensor, group: dist.ProcessGroup) -> Tensor:
    """Update this rank's shard of the parameters, and return all of them."""
    mine = collectives.reduce_scatter_tensor(gradients, "avg", 0, group)
    norm = collectives.all_reduce(mine.square().sum(), "sum", group).sqrt()
    step = LEARNING_RATE * mine * (MAX_NORM / norm).clamp(max=1)
    return collectives.all_gather_tensor(shard - step, 0, group)


def train(device: torch.device) -> dict[str, Tensor]:
    model = network().to(device)
    world = dist.group.WORLD
    assert world is not None
    parameters = list(model.parameters())
    losses = []
    for inputs, targets in my_batches(device):
        loss = error(model(inputs), targets)
        gradients = parameters_to_vector(torch.autograd.grad(loss, parameters))
        shard = parameters_to_vector(parameters).detach().chunk(dist.get_world_size())[dist.get_rank()]
        vector_to_parameters(updated(shard, gradients, world), parameters)
        losses.append(loss.detach())
    say(summary(losses))
    return weights(model)


if __name__ == "__main__":
    with job() as device:
        train(device)
