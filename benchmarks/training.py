"""Compares goccl with Gloo on two ranks of this host, in one run and in turns.

cpu      what communication adds to a step of DDP and of FSDP2
cuda     the whole step, with both ranks on one GPU
startup  init_process_group and new_group, each with its first call
"""

import argparse
import json
import multiprocessing
import os
import socket
import statistics
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.fsdp._fully_shard._fsdp_collectives import DefaultAllGather, DefaultReduceScatter
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

import goccl

RANKS = 2
BACKENDS = ("goccl", "gloo")
TIMEOUT = timedelta(seconds=60)
WIDTH = 512
BATCHES = {"cpu": (1, 32), "cuda": (4, 64)}  # sequences and their length, on each rank
WARM_UP = 2  # DDP rebuilds its buckets in the second step.

Times = dict[str, list[float]]  # milliseconds


def on_ranks(function: Callable[..., Times], *arguments: object) -> Times:
    """Run a function in new processes, and return each of its times on the rank that took longest."""
    listener = socket.create_server(("127.0.0.1", 0))
    host, port = listener.getsockname()
    store = dist.TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    torch.multiprocessing.start_processes(rank_main, (port, function, arguments), RANKS, start_method="forkserver")
    ranks = [json.loads(store.get(f"times/{rank}")) for rank in range(RANKS)]
    return {name: [max(each) for each in zip(*(rank[name] for rank in ranks), strict=True)] for name in ranks[0]}


def rank_main(rank: int, port: int, function: Callable[..., Times], arguments: tuple[object, ...]) -> None:
    torch.set_num_threads(1)
    store = dist.TCPStore("127.0.0.1", port, timeout=TIMEOUT)

    def join(backend: str) -> None:
        dist.init_process_group(backend, store=store, rank=rank, world_size=RANKS, timeout=TIMEOUT)

    def meet(name: str) -> None:
        store.set(f"{name}/{rank}", "")
        store.wait([f"{name}/{other}" for other in range(RANKS)])

    store.set(f"times/{rank}", json.dumps(function(join, meet, *arguments)))
    meet("end")


def timed(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return 1000 * (time.perf_counter() - start)


def transformer() -> nn.TransformerEncoder:
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(WIDTH, 8, 4 * WIDTH, dropout=0.0, batch_first=True)
    return nn.TransformerEncoder(layer, 10)


def ddp(device: str, group: dist.ProcessGroup, communicate: bool) -> nn.Module:
    model = DistributedDataParallel(transformer().to(device), process_group=group)
    if not communicate:
        model.register_comm_hook(None, noop_hook)
    return model


class NoAllGather(DefaultAllGather):
    def __call__(self, *_arguments: Any, **_options: Any) -> None:
        pass


class NoReduceScatter(DefaultReduceScatter):
    def __call__(self, *_arguments: Any, **_options: Any) -> Any:
        pass


def fsdp2(device: str, group: dist.ProcessGroup, communicate: bool) -> nn.Module:
    model, mesh = transformer().to(device), DeviceMesh.from_group(group, device)
    for module in (*model.layers, model):
        fully_shard(module, mesh=mesh)
    for layer in model.layers:
        assert isinstance(layer, FSDPModule)
        if not communicate:
            layer.set_custom_all_gather(NoAllGather())
            layer.set_custom_reduce_scatter(NoReduceScatter())
    return model


WRAPPERS = {"DDP": ddp, "FSDP2": fsdp2}


def stepper(model: nn.Module, inputs: Tensor) -> Callable[[], None]:
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def step() -> None:
        optimizer.zero_grad()
        (model(inputs) - inputs).square().mean().backward()
        optimizer.step()
        if inputs.is_cuda:
            torch.cuda.synchronize()

    return step


def time_steps(join: Callable[[str], None], _meet: object, device: str, wrapper: str, rounds: int) -> Times:
    # Without its collectives FSDP2 computes on whatever its buffers hold, and subnormals would slow that.
    torch.set_flush_denormal(True)
    join("goccl")
    world, gloo = dist.group.WORLD, dist.new_group(backend="gloo", timeout=TIMEOUT)
    assert world is not None and isinstance(gloo, dist.ProcessGroup)
    wrap = WRAPPERS[wrapper]
    models = {"goccl": wrap(device, world, True), "gloo": wrap(device, gloo, True), "none": wrap(device, world, False)}
    torch.manual_seed(1 + dist.get_rank())
    inputs = torch.randn(*BATCHES[device], WIDTH, device=device)
    steps = {name: stepper(model, inputs) for name, model in models.items()}

    times: Times = {name: [] for name in steps}
    for _ in range(WARM_UP + rounds):
        for name, step in steps.items():
            dist.barrier()
            times[name].append(timed(step))

    for pair in zip(models["goccl"].parameters(), models["gloo"].parameters(), strict=True):
        ours, theirs = (each.to_local() if isinstance(each, DTensor) else each for each in pair)
        torch.testing.assert_close(ours, theirs)
    return {name: each[WARM_UP:] for name, each in times.items()}


def report_steps(device: str, rounds: int) -> None:
    with torch.device("meta"):
        parameters = sum(parameter.numel() for parameter in transformer().parameters())
    sequences, length = BATCHES[device]
    print(f"{parameters / 1e6:.1f}M parameters, {sequences} x {length} tokens a rank, {rounds} steps")
    for wrapper in WRAPPERS:
        times = on_ranks(time_steps, device, wrapper, rounds)
        best = {name: min(each) for name, each in times.items()}
        row(f"{wrapper} step, best", best["goccl"], best["gloo"], f"without communication {best['none']:.1f} ms")
        row(f"{wrapper} step, median", statistics.median(times["goccl"]), statistics.median(times["gloo"]))
        if device == "cpu":
            row(f"{wrapper} communication, best", best["goccl"] - best["none"], best["gloo"] - best["none"])


def time_startup(join: Callable[[str], None], meet: Callable[[str], None], backend: str) -> Times:
    values = torch.ones(1)

    def initialise() -> None:
        join(backend)
        dist.all_reduce(values)

    def regroup() -> None:
        group = dist.new_group()
        assert isinstance(group, dist.ProcessGroup)
        dist.all_reduce(values, group=group)

    meet("init")
    first = timed(initialise)
    meet("new")
    second = timed(regroup)
    assert values.item() == RANKS**2
    return {"init_process_group": [first], "new_group": [second]}


def report_startup(rounds: int) -> None:
    print(f"medians of {rounds} new jobs, whose processes have imported torch and goccl")
    jobs = [{backend: on_ranks(time_startup, backend) for backend in BACKENDS} for _ in range(rounds)]
    for name in ("init_process_group", "new_group"):
        ours, theirs = (statistics.median(job[backend][name][0] for job in jobs) for backend in BACKENDS)
        row(f"{name} + first call", ours, theirs, f"difference {ours - theirs:+.1f} ms")


def row(label: str, ours: float, theirs: float, note: str = "") -> None:
    ratio = f"{theirs / ours:5.2f}x" if min(ours, theirs) > 0 else "lost in noise"
    print(f"{label:32}goccl {ours:7.1f} ms   Gloo {theirs:7.1f} ms   {ratio}   {note}".rstrip(), flush=True)


def main() -> None:
    from goccl import _extension  # Here, so that ranks pay for importing it.

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("mode", choices=["cpu", "cuda", "startup"])
    parser.add_argument("--rounds", type=int, default=20, help="samples of each time (default: 20)")
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    if arguments.mode == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no GPU")

    _extension.build()
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    multiprocessing.set_forkserver_preload(["torch._dynamo", "torch.distributed.fsdp", "goccl"])
    where = torch.cuda.get_device_name() if arguments.mode == "cuda" else f"{len(os.sched_getaffinity(0))} CPUs"
    print(f"goccl {goccl.__version__}, torch {torch.__version__}, {RANKS} ranks on {where}")
    if arguments.mode == "startup":
        report_startup(arguments.rounds)
    else:
        report_steps(arguments.mode, arguments.rounds)


if __name__ == "__main__":
    main()
