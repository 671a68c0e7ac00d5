"""Compares goccl with Gloo on two ranks of this host, in one run and in turns.

cpu      what communication adds to a step of DDP and of FSDP2
cuda     the whole step, with both ranks on one GPU
startup  init_process_group and new_group, each with its first call
"""

import argparse
import statistics
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.fsdp._fully_shard._fsdp_collectives import DefaultAllGather, DefaultReduceScatter
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from ranks import TIMEOUT, Times, on_ranks, prepare, timed
from workload import BATCHES, describe, inputs_of, take_turns, transformer

RANKS = 2
BACKENDS = ("goccl", "gloo")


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


def time_steps(join: Callable[[str], None], _barrier: object, device: str, wrapper: str, rounds: int) -> Times:
    # Without its collectives FSDP2 computes on whatever its buffers hold, and subnormals would slow that.
    torch.set_flush_denormal(True)
    join("goccl")
    world, gloo = dist.group.WORLD, dist.new_group(backend="gloo", timeout=TIMEOUT)
    assert world is not None and isinstance(gloo, dist.ProcessGroup)
    wrap = WRAPPERS[wrapper]
    models = {"goccl": wrap(device, world, True), "gloo": wrap(device, gloo, True), "none": wrap(device, world, False)}
    times = take_turns(models, inputs_of(dist.get_rank(), BATCHES[device], device), rounds)

    for pair in zip(models["goccl"].parameters(), models["gloo"].parameters(), strict=True):
        ours, theirs = (each.to_local() if isinstance(each, DTensor) else each for each in pair)
        torch.testing.assert_close(ours, theirs)
    return times


def report_steps(device: str, rounds: int) -> None:
    print(f"{describe(BATCHES[device])}, {rounds} steps")
    for wrapper in WRAPPERS:
        times = on_ranks(RANKS, time_steps, device, wrapper, rounds)
        best = {name: min(each) for name, each in times.items()}
        row(f"{wrapper} step, best", best["goccl"], best["gloo"], f"without communication {best['none']:.1f} ms")
        row(f"{wrapper} step, median", statistics.median(times["goccl"]), statistics.median(times["gloo"]))
        if device == "cpu":
            row(f"{wrapper} communication, best", best["goccl"] - best["none"], best["gloo"] - best["none"])


def time_startup(join: Callable[[str], None], barrier: Callable[[str], None], backend: str) -> Times:
    values = torch.ones(1)

    def initialise() -> None:
        join(backend)
        dist.all_reduce(values)

    def regroup() -> None:
        group = dist.new_group()
        assert isinstance(group, dist.ProcessGroup)
        dist.all_reduce(values, group=group)

    barrier("init")
    first = timed(initialise)
    barrier("new")
    second = timed(regroup)
    assert values.item() == RANKS**2
    return {"init_process_group": [first], "new_group": [second]}


def report_startup(rounds: int) -> None:
    print(f"medians of {rounds} new jobs, whose processes have imported torch and goccl")
    jobs = [{backend: on_ranks(RANKS, time_startup, backend) for backend in BACKENDS} for _ in range(rounds)]
    for name in ("init_process_group", "new_group"):
        ours, theirs = (statistics.median(job[backend][name][0] for job in jobs) for backend in BACKENDS)
        row(f"{name} + first call", ours, theirs, f"difference {ours - theirs:+.1f} ms")


def row(label: str, ours: float, theirs: float, note: str = "") -> None:
    ratio = f"{theirs / ours:5.2f}x" if min(ours, theirs) > 0 else "lost in noise"
    print(f"{label:32}goccl {ours:7.1f} ms   Gloo {theirs:7.1f} ms   {ratio}   {note}".rstrip(), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("mode", choices=["cpu", "cuda", "startup"])
    parser.add_argument("--rounds", type=int, default=20, help="samples of each time (default: 20)")
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    print(f"{RANKS} ranks;", prepare(arguments.mode == "cuda"))
    if arguments.mode == "startup":
        report_startup(arguments.rounds)
    else:
        report_steps(arguments.mode, arguments.rounds)


if __name__ == "__main__":
    main()
