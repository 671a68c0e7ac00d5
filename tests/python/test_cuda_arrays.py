"""goccl.Communicator on the CUDA arrays of torch, CuPy and JAX."""

import numpy as np
import pytest
import torch

import goccl
from harness import Job, same

COUNT = 70_001


def with_torch(values):
    return torch.from_numpy(values).cuda()


def with_cupy(values):
    import cupy

    return cupy.asarray(values)


def with_jax(values):
    import jax

    return jax.device_put(values)


def new_id(rank):
    return goccl.get_unique_id()


def exchange(rank, unique_id, to_gpu):
    inputs = np.random.default_rng(0).integers(100, size=(2, COUNT), dtype=np.int32)
    mine, stream = to_gpu(inputs[rank]), torch.cuda.Stream()
    total, theirs = torch.empty(2, COUNT, dtype=torch.int32, device="cuda")
    with goccl.Communicator.init(2, rank, unique_id) as comm, torch.cuda.stream(stream):
        comm.allreduce(mine, total, goccl.SUM, stream=stream)
        with goccl.group():
            comm.send(mine, 1 - rank, stream=stream)
            comm.recv(theirs, 1 - rank, stream=stream)
        same(total, inputs.sum(0).tolist())
        same(theirs, inputs[1 - rank].tolist())
        with pytest.raises(ValueError, match=r"host|CUDA"):
            comm.allreduce(mine, inputs[0], goccl.SUM)


@pytest.mark.parametrize(
    "to_gpu",
    [
        pytest.param(with_torch, marks=pytest.mark.gpu),
        pytest.param(with_cupy, marks=pytest.mark.clients),
        pytest.param(with_jax, marks=pytest.mark.clients),
    ],
)
def test_cuda_arrays(to_gpu):
    with Job(2, env={"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}, joined=False) as job:
        job.run(exchange, unique_id=job.run(new_id, [0])[0], to_gpu=to_gpu)
