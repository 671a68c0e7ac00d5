"""Runs a function on the ranks of a new job on this host, and collects their times."""

import json
import multiprocessing
import os
import socket
import sys
import time
from collections.abc import Callable
from datetime import timedelta

import torch
import torch.distributed as dist

import goccl

TIMEOUT = timedelta(seconds=60)

Times = dict[str, list[float]]  # milliseconds


def prepare(cuda: bool) -> str:
    """Get ready to start ranks, and describe what they will run on."""
    from goccl import _extension  # Here, so that ranks pay for importing it.

    if cuda and not torch.cuda.is_available():
        sys.exit("torch finds no GPU")
    _extension.build()
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    multiprocessing.set_forkserver_preload(["torch._dynamo", "torch.distributed.fsdp", "goccl"])
    where = torch.cuda.get_device_name() if cuda else f"{len(os.sched_getaffinity(0))} CPUs"
    return f"goccl {goccl.__version__} and torch {torch.__version__}, on {where}"


def on_ranks(size: int, function: Callable[..., Times], *arguments: object) -> Times:
    """Run a function in new processes, and return each of its times on the rank that took longest.

    Its first arguments are join(backend), which makes the default group, and barrier(name), which needs no group.
    RANK is in its environment.
    """
    listener = socket.create_server(("127.0.0.1", 0))
    host, port = listener.getsockname()
    store = dist.TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    torch.multiprocessing.start_processes(rank_main, (size, port, function, arguments), size, start_method="forkserver")
    ranks = [json.loads(store.get(f"times/{rank}")) for rank in range(size)]
    return {name: [max(each) for each in zip(*(rank[name] for rank in ranks), strict=True)] for name in ranks[0]}


def rank_main(rank: int, size: int, port: int, function: Callable[..., Times], arguments: tuple[object, ...]) -> None:
    os.environ["RANK"] = str(rank)
    torch.set_num_threads(1)
    store = dist.TCPStore("127.0.0.1", port, timeout=TIMEOUT)

    def join(backend: str) -> None:
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=TIMEOUT)

    def barrier(name: str) -> None:
        store.set(f"{name}/{rank}", "")
        store.wait([f"{name}/{other}" for other in range(size)])

    store.set(f"times/{rank}", json.dumps(function(join, barrier, *arguments)))
    barrier("end")


def timed(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return 1000 * (time.perf_counter() - start)
