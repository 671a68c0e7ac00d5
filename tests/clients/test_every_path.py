"""Whole programs on GPUs with no peer access and on several hosts, which ranks on one GPU simulate."""

from pathlib import Path
from unittest import mock

import pytest
import torch
from drop_in import PROGRAMS, on_hosts

import common
from goccl import _extension
from harness import DISTANT_PATHS, SPINNING
from single_process import assert_trained_alike, train_alone

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
PATHS = {"shared GPU": (1, {}), "peers": (1, SPINNING), **DISTANT_PATHS}
RANKS = 4  # Two ranks' sum is the same in either order.
WIDTH = 256  # This makes 8 MiB of gradients.


def on_gpu(*values):
    return pytest.param(*values, marks=pytest.mark.gpu)


@pytest.mark.parametrize(("device", "path"), [("cpu", "two hosts"), *(on_gpu("cuda", path) for path in PATHS)])
def test_decoding_has_the_same_bits_at_every_batch_size(tmp_path, device, path):
    output = on_hosts(tmp_path, RANKS, *PATHS[path], EXAMPLES / "tensor_parallel_decoding.py", device=device)
    assert output.count(f"on {device}: the same bits") == 2


def train(directory, backend, path):
    """Returns each rank's weights after each kind of training."""
    program = PROGRAMS / "with_three_trainings.py"
    print(path, on_hosts(directory, RANKS, *PATHS[path], program, backend, WIDTH, directory), sep="\n")
    return [torch.load(directory / f"weights{rank}.pt") for rank in range(RANKS)]


@pytest.fixture(scope="module")
def on_a_shared_gpu(tmp_path_factory, backend):
    """Each rank's weights, which must be close to those that one process learns."""
    if backend == "goccl":
        _extension.build()
    ranks = train(tmp_path_factory.mktemp("shared"), backend, "shared GPU")
    with mock.patch.object(common, "WIDTH", WIDTH):
        alone = train_alone(common.network(), "cpu")
    assert_trained_alike(ranks[0]["DDP"], *alone, 1e-3)
    assert_trained_alike(ranks[0]["FSDP2"], *alone, 1e-3)
    assert_trained_alike({name: value for rank in ranks for name, value in rank["1F1B"].items()}, *alone, 1e-3)
    return ranks


@pytest.mark.gpu
@pytest.mark.parametrize("path", ["two hosts", "two hosts, spinning"])
@pytest.mark.parametrize("backend", ["goccl", "nccl"], scope="module")
def test_two_hosts_train_to_the_bits_of_a_shared_gpu(tmp_path, on_a_shared_gpu, backend, path):
    for actual, expected in zip(train(tmp_path, backend, path), on_a_shared_gpu, strict=True):
        for training, weights in expected.items():
            assert actual[training].keys() == weights.keys()
            for name, value in weights.items():
                assert actual[training][name].view(torch.int32).equal(value.view(torch.int32)), f"{training}: {name}"


@pytest.mark.gpu
@pytest.mark.parametrize("path", ["host memory", "host memory, spinning"])
def test_a_posted_receive_does_not_hold_up_another_groups_send(tmp_path, path):
    output = on_hosts(tmp_path, 2, *PATHS[path], PROGRAMS / "with_crossed_groups.py", "nccl")
    assert output.count("has every echo") == 2
