"""Hugging Face and Lightning, on ranks that have torchrun's environment, against plain training in one process.

The frameworks take seconds to import, so nothing here does that before it must.
"""

import importlib.util
import os

import pytest
import torch
import torch.distributed as dist

import common
import harness
from goccl import _extension
from launcher import as_under_torchrun
from pages import block
from single_process import DEVICES, assert_all_trained_alike, device_named, packed, train_alone, unpacked


def needs(*packages):
    missing = [package for package in packages if not importlib.util.find_spec(package)]
    return pytest.mark.skipif(bool(missing), reason=f"install goccl[frameworks] for {', '.join(missing)}")


@pytest.fixture(scope="module", params=DEVICES)
def device(request):
    return request.param


@pytest.fixture(scope="module")
def run(device):
    """Calls a function on two ranks that have no group yet. They serve until a call fails."""
    _extension.build()
    idle = []

    def run(function, **arguments):
        job = idle.pop() if idle else harness.Job(2, joined=False)
        try:
            with as_under_torchrun(job, device):
                results = job.run(function, **arguments)
        except BaseException:
            job.close()
            raise
        idle.append(job)
        return [unpacked(result) for result in results]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(harness, "TIMEOUT", 2 * harness.TIMEOUT)
        yield run
    for job in idle:
        job.close()


def gpt2(weights):
    import transformers

    import gpt2_accelerate as example

    if weights == "pretrained":
        return example.pretrained()
    torch.manual_seed(0)
    config = transformers.GPT2Config(n_layer=6, **example.NO_DROPOUT)  # distilgpt2 is GPT-2 with half the layers.
    rows = torch.randint(config.vocab_size, (example.STEPS * example.BATCH, example.LENGTH))
    return transformers.GPT2LMHeadModel(config), rows


def sample(weights):
    """Some of each tensor: all of them are 330 MB."""
    return {name: value.flatten()[:: 1 + value.numel() // 100_000].clone() for name, value in weights.items()}


@pytest.fixture(scope="module")
def gpt2_alone(device, weights):
    import gpt2_accelerate as example

    model, rows = gpt2(weights)
    before = sample(model.state_dict())
    optimizer = torch.optim.SGD(model.to(device).train().parameters(), example.LEARNING_RATE)
    for tokens in rows.to(device).split(example.BATCH):
        optimizer.zero_grad()
        logits = model(tokens).logits
        torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten()).backward()
        optimizer.step()
    return before, sample(model.cpu().state_dict())


def fine_tune(rank, script, weights):
    model, rows = gpt2(weights)
    with common.job() as device:
        importlib.import_module(script).train(device, model, rows)
        assert dist.get_backend() == "goccl"
    assert model.device == device
    return packed(sample(model.state_dict()))


# GPU machines often have no network, so there the same architecture starts from random weights.
@needs("transformers", "accelerate")
@pytest.mark.parametrize("script", ["gpt2_accelerate", "gpt2_trainer"])
@pytest.mark.parametrize(
    ("device", "weights"),
    [("cpu", "pretrained"), pytest.param("cuda", "random weights", marks=pytest.mark.gpu)],
    scope="module",
)
def test_distilgpt2(run, gpt2_alone, script, weights):
    assert_all_trained_alike(run(fine_tune, script=script, weights=weights), *gpt2_alone, 0.01)


def fit_with_lightning(rank, kind):
    import lightning_ddp

    weights = lightning_ddp.train(common.local_device())
    assert dist.get_backend() == "goccl"
    assert dist.group.WORLD.bound_device_id == (device_named(kind) if kind == "cuda" else None)
    dist.destroy_process_group()
    return packed(weights)


@needs("lightning")
def test_lightning(run, device):
    assert_all_trained_alike(run(fit_with_lightning, kind=device), *train_alone(common.network(), device))


def start_accelerate_as_the_manual_does(rank, kind):
    from accelerate import Accelerator

    names = {"os": os, "dist": dist, "Accelerator": Accelerator}
    exec(block("guide/pytorch.md", "Accelerator(cpu=True)" if kind == "cpu" else "Accelerator()").text, names)
    accelerator = names["accelerator"]
    return dist.get_backend(), accelerator.gather(torch.tensor([rank], device=accelerator.device)).tolist()


@needs("accelerate")
def test_the_manuals_accelerate(device):
    with harness.Job(2, joined=False) as job, as_under_torchrun(job, device):  # accelerate starts once a process.
        assert job.run(start_accelerate_as_the_manual_does, kind=device) == [("goccl", [0, 1])] * 2


def start_lightning_as_the_manual_does(rank, kind):
    from lightning_ddp import DDPStrategy, Trainer

    text = block("guide/pytorch.md", "DDPStrategy").text
    names = {"os": os, "torch": torch, "Trainer": Trainer, "DDPStrategy": DDPStrategy}
    exec(text.replace('torch.device("cuda", 0)  # or ', "") if kind == "cpu" else text, names)
    strategy = names["trainer"].strategy
    strategy.setup_environment()
    assert dist.get_backend() == "goccl"
    total = strategy.reduce(torch.tensor(rank + 1.0, device=strategy.root_device), reduce_op="sum")
    dist.destroy_process_group()
    return packed({"total": total})


@needs("lightning")
def test_the_manuals_lightning(run, device):
    assert [each["total"] for each in run(start_lightning_as_the_manual_does, kind=device)] == [3, 3]
