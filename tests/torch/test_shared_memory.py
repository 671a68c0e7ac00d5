"""Host memory that the ranks read and write directly."""

import gc
import os
import time
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import goccl
from harness import noise, same_bits


def is_in_heap(address):
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(edge, 16) for edge in line.split()[0].split("-"))
        if start <= address < end:
            return "goccl-heap" in line
    return False


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_sum_has_the_bits_of_ordinary_memory(rank, dtype):
    shared = goccl.shared_empty((700, 1001), dtype)
    assert is_in_heap(shared.data_ptr())
    for seed in range(3):
        ordinary = noise(10 * seed + rank, 700, 1001).to(dtype)
        dist.all_reduce(shared.copy_(ordinary))
        dist.all_reduce(ordinary)
        same_bits(shared, ordinary)


@pytest.mark.parametrize("dtype", [np.float32, torch.float32])
def test_memory_is_freed_with_its_last_view(dtype):
    view = goccl.shared_empty([1000, 1000], dtype)[500:]
    address = np.asarray(view).ctypes.data
    gc.collect()
    view[:] = 1
    assert is_in_heap(address)
    del view
    deadline = time.monotonic() + 30
    while is_in_heap(address):
        assert time.monotonic() < deadline
        time.sleep(0.1)


@pytest.mark.parametrize("dtype", ["int16", torch.int16])
def test_shapes(dtype):
    for shape, want in [(5, (5,)), (np.int64(5), (5,)), ((), ()), ((3, 0), (3, 0)), (torch.Size([2, 3]), (2, 3))]:
        assert goccl.shared_empty(shape, dtype).shape == want
    with pytest.raises(ValueError, match="negative length"):
        goccl.shared_empty((-1, -4), dtype)
    with pytest.raises(goccl.Error, match="cannot allocate"):
        goccl.shared_empty(1 << 50, dtype)


@pytest.mark.ranks(1)
def test_a_forked_child_does_not_free_its_parents_memory():
    shared = goccl.shared_empty(1 << 20, np.uint8)
    shared[:] = 7
    child = os.fork()
    if child == 0:
        del shared
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    assert (shared == 7).all()


@pytest.mark.ranks(1)
def test_a_forked_child_keeps_what_its_parent_frees():
    shared = goccl.shared_empty(1 << 20, np.uint8)
    shared[:] = 7
    freed, tell = os.pipe()
    child = os.fork()
    if child == 0:
        os.read(freed, 1)
        intact = (shared == 7).all()
        shared[:] = 8
        os._exit(0 if intact else 1)
    del shared
    other = goccl.shared_empty(1 << 20, np.uint8)
    other[:] = 9
    os.write(tell, b"x")
    assert os.waitpid(child, 0)[1] == 0
    assert (other == 9).all()


def train(model, rank):
    for step in range(3):
        model.zero_grad()
        model(noise(10 * step + rank, 4, 300)).square().sum().backward()


@pytest.mark.ranks(2, env={"CUDA_VISIBLE_DEVICES": ""})
def test_ddp_has_its_buckets_there(rank):
    layer = nn.Linear(300, 300, bias=False)
    train(DistributedDataParallel(layer, gradient_as_bucket_view=True), rank)
    assert is_in_heap(layer.weight.grad.data_ptr())
    got = layer.weight.grad.clone()
    inputs = [noise(20 + r, 4, 300) for r in range(2)]
    torch.testing.assert_close(got, sum((x @ layer.weight.detach().T).T @ x for x in inputs), atol=1e-4, rtol=1e-4)


@pytest.mark.ranks(2)
def test_fsdp2_can_have_its_buffers_there(rank, size):
    gradients = []
    for shared in (False, True):
        torch.manual_seed(0)
        layer = fully_shard(nn.Linear(300, 300), mesh=init_device_mesh("cpu", (size,)))
        layer.set_allocate_memory_from_process_group_for_comm(shared)
        train(layer, rank)
        gradients.append(layer.weight.grad.to_local())
        assert is_in_heap(gradients[-1].data_ptr()) == shared
    same_bits(*gradients)
