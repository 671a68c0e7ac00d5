"""A small model and its data. Nothing in this folder knows of goccl, but for registering it when it is named."""

import json
import os
from pathlib import Path

import torch
from torch import nn

STEPS, BATCH, WIDTH, LEARNING_RATE = 8, 24, 32, 0.5


def network():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Sequential(nn.Linear(WIDTH, 101), nn.Tanh(), nn.Linear(101, WIDTH)) for _ in range(2)))


def batches():
    """The same rows at every step, so that the loss shows what each update did."""
    return torch.randn(BATCH, WIDTH, generator=torch.Generator().manual_seed(1)).repeat(STEPS, 1, 1)


def share():
    """This rank's rows of every step's batch."""
    return batches().chunk(int(os.environ.get("WORLD_SIZE", "1")), dim=1)[int(os.environ.get("RANK", "0"))]


def loss_of(model, inputs):
    return nn.functional.mse_loss(model(inputs), inputs.sin())


def fit(model, device):
    """Returns this rank's loss at each step."""
    optimizer, losses = torch.optim.SGD(model.parameters(), LEARNING_RATE), []
    for inputs in share().to(device):
        optimizer.zero_grad()
        loss = loss_of(model, inputs)
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return losses


def mean_over_ranks(losses):
    stacked = torch.stack(losses)
    torch.distributed.all_reduce(stacked)
    return (stacked / torch.distributed.get_world_size()).tolist()


def own_gpu():
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    return torch.device("cuda", torch.cuda.current_device())


def register(backend):
    if backend == "goccl":  # An installed package needs no import.
        import goccl  # noqa: F401


def report(result):
    if os.environ["RANK"] == "0":
        Path("result.json").write_text(json.dumps(result))
