"""goccl.Communicator on the CUDA arrays of torch, CuPy and JAX."""

import secrets
import socket
import struct
import subprocess

import numpy as np
import pytest
import torch

import goccl
from goccl import _paths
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


def halo(rank, unique_id):
    memory = goccl.mem_alloc(8 * COUNT)
    values = torch.as_tensor(memory, device="cuda").view(torch.int32).view(2, COUNT)
    values[0], values[1] = rank + 1, 0
    with goccl.Communicator.init(2, rank, unique_id) as comm:
        torch.cuda.synchronize()
        window = comm.register_window(memory)
        comm.put_signal(values[0], 1 - rank, window, COUNT)
        comm.signal(1 - rank)
        comm.wait_signal(goccl.WaitSignalDesc(1 - rank, 2))
        same(values[1], [2 - rank] * COUNT)
        assert window.get_peer_device_pointer(1, 4) - window.get_lsa_device_pointer(0) > 4 << 30
        assert struct.unpack_from("QQ", bytes(window)) == (memory.handle, 8 * COUNT)
        device = comm.create_dev_comm(goccl.NCCLDevCommRequirements(lsa_barrier_count=3, gin_context_count=1))
        assert struct.unpack_from("10i", bytes(device)) == (rank, 2, rank, 2, 3, 0, 0, 1, 0, 0)
        with pytest.raises(goccl.Error, match="window of CUDA memory or a device communicator"):
            comm.suspend()
        comm.close_all_resources()
        comm.suspend()
        comm.resume()
        comm.allreduce(values[0], values[1])
        same(values[1], [3] * COUNT)
        goccl.checkpoint.prepare()
        goccl.checkpoint.restore()
        comm.allreduce(values[1], values[0])
        same(values[0], [6] * COUNT)
    goccl.mem_free(memory)


@pytest.mark.gpu
def test_windows_and_pauses(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"127.0.0.1:{listener.getsockname()[1]}"
    (tmp_path / "place").write_text(f"goccl://{address}")
    env = {"NCCL_CHECKPOINT_KVS_PATH": str(tmp_path / "place"), "GOCCL_TOKEN": secrets.token_hex()}
    with subprocess.Popen([_paths.built("bin/goccl"), "serve", "--listen", address], env=env) as server:
        try:
            with Job(2, env=env, joined=False) as job:
                job.run(halo, unique_id=job.run(new_id, [0])[0])
        finally:
            server.terminate()
