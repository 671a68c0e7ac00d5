"""Training in one process with no process group, and the comparison with it."""

import copy
import pickle

import pytest
import torch

import common

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def device_named(kind):
    return torch.device("cuda", 0) if kind == "cuda" else torch.device("cpu")


def packed(weights):
    """Plain bytes: a pipe would share a tensor's memory, not copy it."""
    return pickle.dumps({name: value.detach().cpu().numpy() for name, value in weights.items()})


def unpacked(data):
    return {name: torch.from_numpy(value) for name, value in pickle.loads(data).items()}


def snapshot(model):
    return copy.deepcopy(model).cpu().state_dict()


def train_alone(model, device, parts=1, present=lambda step, part: True):
    """Returns the weights before and after. A step sums the gradients of the parts of its batch that are present."""
    before = snapshot(model)
    optimizer = common.sgd(model.to(device))
    for step, (inputs, targets) in enumerate(common.batches(device_named(device))):
        optimizer.zero_grad()
        for part, (x, y) in enumerate(zip(inputs.chunk(parts), targets.chunk(parts), strict=True)):
            if present(step, part):
                ((model(x) - y).square().mean() / parts).backward()
        optimizer.step()
    return before, snapshot(model)


def assert_trained_alike(actual, before, after, tolerance=1e-4):
    """The error is relative to how far training moved each tensor, so that small steps cannot hide a wrong one."""
    assert actual.keys() == after.keys()
    for name, expected in after.items():
        moved = (expected - before[name]).double().norm()
        missed = (actual[name] - expected).double().norm()
        assert moved > 0, f"training left {name} as it was"
        assert missed <= tolerance * moved, f"{name} is off by {missed / moved:.2g} of its change"


def assert_all_trained_alike(ranks, before, after, tolerance=1e-4):
    assert_trained_alike(ranks[0], before, after, tolerance)
    for other in ranks[1:]:
        torch.testing.assert_close(other, ranks[0], rtol=0, atol=0)
