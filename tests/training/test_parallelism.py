"""Runs the examples' training code on ranks, and compares the weights with those of one process."""

import importlib

import pytest
import torch
from torch import nn

import common
import compiled
import ddp
import ddp_batchnorm
import ddp_unused
import experts
import harness
from goccl import _extension
from launcher import visible_gpus
from single_process import (
    DEVICES,
    assert_all_trained_alike,
    assert_trained_alike,
    device_named,
    packed,
    snapshot,
    train_alone,
    unpacked,
)


def call_example(rank, name, device, arguments):
    torch._inductor.config.compile_threads = 1  # A pool of compilers takes longer to start than two kernels do.
    module, function = name.split(".")
    return packed(getattr(importlib.import_module(module), function)(device_named(device), *arguments))


@pytest.fixture(scope="module", params=DEVICES)
def device(request):
    return request.param


@pytest.fixture(scope="module")
def run(device):
    """Calls an example's function on every rank of a job of some size. A job serves until a call fails."""
    _extension.build()
    jobs = {}

    def run(size, name, *arguments):
        job = jobs.pop(size, None) or harness.Job(size, device, visible_gpus(device))
        try:
            results = job.run(call_example, name=name, device=device, arguments=arguments)
        except BaseException:
            job.close()
            raise
        jobs[size] = job
        return [unpacked(result) for result in results]

    yield run
    for job in jobs.values():
        job.close()


@pytest.fixture(scope="module")
def alone(device):
    return train_alone(common.network(), device)


def on_gpu_only(test):
    return pytest.mark.parametrize("device", DEVICES[1:], indirect=True)(test)


def test_the_comparison_notices_one_missing_gradient(device, alone):
    _, complete = train_alone(common.network(), device, 4)
    assert_trained_alike(complete, *alone)
    _, flawed = train_alone(common.network(), device, 4, lambda step, part: (step, part) != (5, 3))
    with pytest.raises(AssertionError, match="is off by"):
        assert_trained_alike(flawed, *alone, tolerance=0.02)


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("options", ddp.OPTIONS)
def test_ddp(run, alone, size, options):
    assert_all_trained_alike(run(size, "ddp.train", options), *alone)


@pytest.mark.parametrize("size", [2, 3])
def test_ddp_with_unused_parameters(run, device, size):
    assert_all_trained_alike(run(size, "ddp_unused.train"), *train_alone(ddp_unused.Branching(), device, size))


@pytest.mark.parametrize("steps", [(6, 12), (4, 6, 12)], ids=str)
def test_ddp_join(run, device, steps):
    expected = train_alone(common.network(), device, len(steps), lambda step, rank: step < steps[rank])
    assert_all_trained_alike(run(len(steps), "ddp_join.train"), *expected)


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize(("hook", "tolerance"), [("fp16", 0.003), ("bf16", 0.02)])
def test_ddp_with_16_bit_gradients(run, alone, size, hook, tolerance):
    assert_all_trained_alike(run(size, "ddp_hooks.train", hook), *alone, tolerance)


@pytest.mark.parametrize("size", [2, 3])
def test_ddp_with_powersgd(run, alone, size):
    """The compression is lossy but linear: ranks with parts of a batch equal one process that compresses too."""
    before, uncompressed = alone
    (expected,) = run(1, "ddp_hooks.train", "PowerSGD")
    assert not torch.allclose(expected["0.up.weight"], uncompressed["0.up.weight"], atol=1e-3)
    assert_all_trained_alike(run(size, "ddp_hooks.train", "PowerSGD"), before, expected, 1e-3)


@pytest.mark.parametrize("size", [2, 4])
def test_two_sites(run, device, alone, size):
    sites = [common.network().to(device) for _ in range(2)]
    optimizers, agreed = [common.sgd(site) for site in sites], common.network().to(device)
    outer_optimizer = torch.optim.SGD(agreed.parameters(), lr=0.7, momentum=0.9, nesterov=True)
    for step in range(common.STEPS):
        for part, (site, optimizer) in enumerate(zip(sites, optimizers, strict=True)):
            inputs, targets = common.batches(device_named(device), part, 2)[step]
            optimizer.zero_grad()
            common.error(site(inputs), targets).backward()
            optimizer.step()
        if step % 3 == 2:
            for common_weight, *local in zip(agreed.parameters(), *(site.parameters() for site in sites), strict=True):
                common_weight.grad = (common_weight - sum(local) / 2).detach()
            outer_optimizer.step()
            for site in sites:
                site.load_state_dict(agreed.state_dict())
    assert_all_trained_alike(run(size, "multi_site.train"), alone[0], snapshot(agreed), 0.2)  # 4 bits are coarse.


@pytest.mark.parametrize("size", [2, 3])
def test_zero_redundancy_optimizer(run, alone, size):
    assert_all_trained_alike(run(size, "ddp_zero.train"), *alone)


@on_gpu_only
@pytest.mark.parametrize("size", [2, 3])
def test_sync_batchnorm(run, device, size):
    before, after = train_alone(ddp_batchnorm.normalised_network(), device)
    ranks = run(size, "ddp_batchnorm.train")
    for weights in (after, *ranks):
        del weights["1.down.bias"]  # Normalising cancels it, so its gradient is only rounding noise.
    for weights in ranks:
        assert_trained_alike(weights, before, after, 1e-3)


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("precision", ["float32", "bfloat16", "bfloat16, reduced as float32"])
def test_fsdp2(run, alone, size, precision):
    assert_all_trained_alike(run(size, "fsdp2.train", precision), *alone, 1e-4 if precision == "float32" else 0.02)


@pytest.mark.parametrize(("saver", "size", "new_size"), [("save", 3, 2), ("async_save", 2, 3)])
def test_checkpoints_resume_on_another_number_of_ranks(run, alone, tmp_path, saver, size, new_size):
    assert_all_trained_alike(run(size, f"checkpoints.{saver}", str(tmp_path)), *alone)
    assert_all_trained_alike(run(new_size, "checkpoints.resume", str(tmp_path)), *alone)


@on_gpu_only
@pytest.mark.parametrize("size", [2, 3])
def test_fsdp1(run, alone, size):
    assert_all_trained_alike(run(size, "fsdp1.train"), *alone)


@pytest.mark.parametrize("size", [2, 4])
def test_tensor_parallel(run, alone, size):
    assert_all_trained_alike(run(size, "tensor_parallel.train"), *alone)


def test_tensor_parallel_with_fsdp2(run, alone):
    assert_all_trained_alike(run(4, "mesh_2d.train"), *alone)


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("schedule", ["GPipe", "1F1B"])
def test_pipeline(run, alone, size, schedule):
    stages = run(size, "pipeline.train", schedule)
    assert sum(map(len, stages)) == len(alone[1])
    assert_trained_alike({name: value for stage in stages for name, value in stage.items()}, *alone)


class DenseMixture(nn.Module):
    """Runs every expert on every token, and picks. It counts the tokens that each rank would send to each."""

    def __init__(self, size):
        super().__init__()
        self.ranks = nn.ModuleList(experts.Mixture(rank, size) for rank in range(size))
        for rank in self.ranks:
            rank.router = self.ranks[0].router
        self.counts = set()

    def forward(self, tokens):
        confidence, choice = self.ranks[0].router(tokens).softmax(1).max(1)
        self.counts.update(choice.bincount(minlength=len(self.ranks)).tolist())
        answers = torch.stack([rank.expert(tokens) for rank in self.ranks])
        return tokens.lerp(answers[choice, range(len(tokens))], confidence[:, None])


@pytest.mark.parametrize("size", [3, 4])
def test_mixture_of_experts(run, device, size):
    dense = DenseMixture(size)
    expected = train_alone(dense, device, size)
    assert {0, 1, 2, 3} <= dense.counts
    ranks = run(size, "experts.train")
    merged = {f"ranks.{rank}.{name}": value for rank in range(size) for name, value in ranks[rank].items()}
    assert_trained_alike(merged, *expected)


def test_functional_collectives_under_compile(run, device, monkeypatch):
    monkeypatch.setattr(harness, "TIMEOUT", 3 * harness.TIMEOUT)
    model = common.network()
    before = snapshot(model)
    optimizer = torch.optim.SGD(model.to(device).parameters(), common.LEARNING_RATE)
    norms = []
    for inputs, targets in common.batches(device_named(device)):
        optimizer.zero_grad()
        common.error(model(inputs), targets).backward()
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), compiled.MAX_NORM))
        optimizer.step()
    assert max(norms) > compiled.MAX_NORM  # Otherwise the all-reduce would not matter.
    assert_all_trained_alike(run(2, "compiled.train"), before, snapshot(model))
