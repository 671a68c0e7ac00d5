"""Gives forked ranks what torchrun would, without the cost of starting interpreters."""

import contextlib
import os
import socket

import torch.distributed as dist


def visible_gpus(device):
    """One GPU or none. The examples use a GPU if they see one, and torch's PowerSGD assumes that they do."""
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    return {"CUDA_VISIBLE_DEVICES": first if device == "cuda" else ""}


def _set_environment(rank, shared):
    os.environ.update(shared, RANK=str(rank), LOCAL_RANK=str(rank))


@contextlib.contextmanager
def as_under_torchrun(job, device):
    """Meanwhile this process serves the store, as torchrun's agent does."""
    listener = socket.create_server(("127.0.0.1", 0))
    host, port = listener.getsockname()
    store = dist.TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    size = str(len(job.processes))
    shared = {
        "MASTER_ADDR": host,
        "MASTER_PORT": str(store.port),
        "WORLD_SIZE": size,
        "LOCAL_WORLD_SIZE": size,
        "TORCHELASTIC_RUN_ID": "test",
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        **visible_gpus(device),
    }
    job.run(_set_environment, shared=shared)
    yield
