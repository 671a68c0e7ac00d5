"""Distributed checkpoints of FSDP2 training. Any number of ranks can resume from one.

    torchrun --nproc-per-node 2 examples/checkpoints.py save /tmp/checkpoint
    torchrun --nproc-per-node 3 examples/checkpoints.py resume /tmp/checkpoint

`async_save` in place of `save` writes it while training goes on.
"""

import argparse
from concurrent.futures import Future
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from common import STEPS, fit, job, my_batches, sgd, weights
from fsdp2 import sharded_network

HALFWAY = STEPS // 2


def state_of(model: nn.Module, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    model_state, optimizer_state = get_state_dict(model, optimizer)
    return {"model": model_state, "optimizer": optimizer_state}


def save(device: torch.device, directory: str) -> dict[str, Tensor]:
    model = sharded_network(device)
    optimizer, data = sgd(model), my_batches(device)
    fit(model, optimizer, data[:HALFWAY])
    dcp.save(state_of(model, optimizer), checkpoint_id=directory)
    fit(model, optimizer, data[HALFWAY:])
    return weights(model)


def async_save(device: torch.device, directory: str) -> dict[str, Tensor]:
    # The saving thread makes CPU calls. A group orders those apart from CUDA calls, so only CPU training needs another.
    group = dist.new_group() if device.type == "cpu" else dist.group.WORLD
    assert isinstance(group, dist.ProcessGroup)
    model = sharded_network(device)
    optimizer, data = sgd(model), my_batches(device)
    fit(model, optimizer, data[:HALFWAY])
    saving = dcp.async_save(state_of(model, optimizer), checkpoint_id=directory, process_group=group)
    fit(model, optimizer, data[HALFWAY:])
    assert isinstance(saving, Future)
    saving.result()
    return weights(model)


def resume(device: torch.device, directory: str) -> dict[str, Tensor]:
    model = sharded_network(device)
    optimizer = sgd(model)
    state = state_of(model, optimizer)
    dcp.load(state, checkpoint_id=directory)
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    fit(model, optimizer, my_batches(device)[HALFWAY:])
    return weights(model)


if __name__ == "__main__":
    actions = {"save": save, "async_save": async_save, "resume": resume}
    parser = argparse.ArgumentParser()
    parser.add_argument("action", choices=actions)
    parser.add_argument("directory")
    arguments = parser.parse_args()
    with job() as device:
        actions[arguments.action](device, arguments.directory)
