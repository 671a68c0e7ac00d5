"""Sites that train on their own, and average their updates in 4 bits every few steps, as DiLoCo does.

torchrun --nproc-per-node 4 examples/multi_site.py

Each site is a run of consecutive ranks, with ordinary DDP among them. Only the outer step crosses the slow link between
the sites. In it, each rank takes one share of the update, and averages that with the ranks that have its place at the
other sites.
"""

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import parameters_to_vector

import goccl
from common import error, job, my_batches, network, say, sgd, summary, weights

SITES = 2
LOCAL_STEPS = 3


def train(device: torch.device) -> dict[str, Tensor]:
    mesh = init_device_mesh(device.type, (SITES, dist.get_world_size() // SITES), mesh_dim_names=("across", "inside"))
    across, inside = mesh.get_group("across"), mesh.get_group("inside")
    module = network().to(device)
    for parameter in module.parameters():  # DDP would make the weights equal only within a site.
        dist.broadcast(parameter.detach(), 0)
    model = DistributedDataParallel(module, process_group=inside)
    optimizer, parameters = sgd(model), list(model.parameters())

    def own_share() -> Tensor:
        return parameters_to_vector(parameters).detach().tensor_split(inside.size())[inside.rank()]

    agreed = own_share().clone()  # The weights that all sites had after the last outer step.
    feedback = torch.zeros_like(agreed)
    outer_optimizer = torch.optim.SGD([agreed], lr=0.7, momentum=0.9, nesterov=True)

    @torch.no_grad()
    def outer_step() -> None:
        agreed.grad = agreed - own_share()
        goccl.quantized_all_reduce(agreed.grad, dist.ReduceOp.AVG, across, bits=4, feedback=feedback)
        outer_optimizer.step()
        whole = parameters_to_vector(parameters)
        dist.all_gather(list(whole.tensor_split(inside.size())), agreed, inside)
        for parameter, values in zip(parameters, whole.split([p.numel() for p in parameters]), strict=True):
            parameter.copy_(values.view_as(parameter))

    losses = []
    for step, (inputs, targets) in enumerate(my_batches(device), start=1):
        optimizer.zero_grad()
        loss = error(model(inputs), targets)
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
        if step % LOCAL_STEPS == 0:
            outer_step()
    say(summary(losses))
    return weights(model.module)


if __name__ == "__main__":
    with job() as device:
        train(device)
