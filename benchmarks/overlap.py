"""Measures how much goccl's work slows a DDP step.

hidden      the share of communication that the backward pass hides, on two ranks
core-share  the CPU time that goccl takes during training, on two ranks
scaling     the efficiency of 1 to 8 CPU ranks, each bound to a core
"""

import argparse
import os
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from ranks import Times, on_ranks, prepare, timed
from workload import BATCHES, LAYERS, WARM_UP, describe, inputs_of, stepper, take_turns, transformer

# Efficiency depends on the tokens that a rank has, and hardly on the model's depth. A shallow one keeps the run short.
SCALING_BATCH, SCALING_LAYERS = (4, 64), 2

Join = Callable[[str], None]
Hook = Callable[[list[float], dist.GradBucket], Future[Tensor]]


def overlapping_hook(spent: list[float], bucket: dist.GradBucket) -> Future[Tensor]:
    """Start the all-reduce, as DDP does, and note the CPU time that this took."""
    start = time.thread_time()
    work = dist.all_reduce(bucket.buffer(), dist.ReduceOp.AVG, async_op=True)
    assert work is not None
    future = work.get_future()
    spent.append(time.thread_time() - start)
    averaged: Future[Tensor] = future.then(lambda done: done.value()[0])
    return averaged


def blocking_hook(_spent: list[float], bucket: dist.GradBucket) -> Future[Tensor]:
    dist.all_reduce(bucket.buffer(), dist.ReduceOp.AVG)
    return noop_hook(None, bucket)


def ddp(device: str, hook: Hook | None, spent: list[float], layers: int = LAYERS) -> nn.Module:
    model = DistributedDataParallel(transformer(layers).to(device))
    if hook is not None:
        model.register_comm_hook(spent, hook)
    return model


def time_overlap(join: Join, _barrier: object, device: str, rounds: int) -> Times:
    join("goccl")
    hooks: dict[str, Hook] = {"overlapping": overlapping_hook, "blocking": blocking_hook, "none": noop_hook}
    models = {name: ddp(device, hook, []) for name, hook in hooks.items()}
    times = take_turns(models, inputs_of(dist.get_rank(), BATCHES[device], device), rounds)
    torch.testing.assert_close(list(models["overlapping"].parameters()), list(models["blocking"].parameters()))
    return times


def report_overlap(device: str, rounds: int) -> None:
    print(f"2 ranks, {describe(BATCHES[device])}, {rounds} steps")
    times = on_ranks(2, time_overlap, device, rounds)
    for label, pick in (("best", min), ("median", median)):
        usual, blocking, alone = (pick(times[name]) for name in ("overlapping", "blocking", "none"))
        share = f"{max(blocking - usual, 0) / (blocking - alone):.0%}" if blocking > alone else "lost in noise"
        print(
            f"{label:7}step {usual:.1f} ms; {blocking:.1f} with blocking calls, {alone:.1f} with none. Hidden: {share}"
        )


def cpu_seconds_outside(threads: list[int]) -> float:
    """The CPU time of this process's other threads, those that have ended included."""
    clocks = (~thread << 3 | 6 for thread in threads)  # as pthread_getcpuclockid makes them
    return -sum(map(time.clock_gettime, clocks)) + time.process_time()


def time_threads(join: Join, _barrier: object, device: str, seconds: float) -> Times:
    inputs = inputs_of(int(os.environ["RANK"]), BATCHES[device], device)
    stepper(transformer(1).to(device), inputs)()  # Starts torch's and CUDA's threads, so any later one is goccl's.
    others = [int(thread) for thread in os.listdir("/proc/self/task")]
    join("goccl")
    spent: list[float] = []
    step = stepper(ddp(device, overlapping_hook, spent), inputs)
    pace = torch.tensor([timed(step) for _ in range(WARM_UP + 1)][-1])
    dist.all_reduce(pace, dist.ReduceOp.MAX)
    steps = int(1000 * seconds / pace) + 1

    spent.clear()
    before = cpu_seconds_outside(others)
    elapsed = timed(lambda: [step() for _ in range(steps)])
    background = cpu_seconds_outside(others) - before
    return {"elapsed": [elapsed], "step": [elapsed / steps], "own": [1000 * background], "calls": [1000 * sum(spent)]}


def report_threads(device: str, seconds: float) -> None:
    print(f"2 ranks, {describe(BATCHES[device])}, the busier rank")
    times = {name: each[0] for name, each in on_ranks(2, time_threads, device, seconds).items()}
    print(f"steps of {times['step']:.1f} ms for {times['elapsed'] / 1000:.1f} s")
    print(f"goccl's own threads: {times['own'] / times['elapsed']:.2%} of a core")
    print(f"torch's threads inside all_reduce, with torch's own part: {times['calls'] / times['elapsed']:.2%}")


def physical_cores() -> list[int]:
    """One CPU of each core that this process may use."""
    cores: dict[str, int] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        cores.setdefault(siblings.read_text() if siblings.exists() else str(cpu), cpu)
    return list(cores.values())


def time_scaling(join: Join, _barrier: object, cores: list[int], rounds: int) -> Times:
    rank = int(os.environ["RANK"])
    os.sched_setaffinity(0, [cores[rank]])  # Before goccl starts its threads, which then share the core.
    join("goccl")
    models = {"goccl": ddp("cpu", None, [], SCALING_LAYERS), "none": ddp("cpu", noop_hook, [], SCALING_LAYERS)}
    times = take_turns(models, inputs_of(rank, SCALING_BATCH, "cpu"), rounds)
    weights = nn.utils.parameters_to_vector(models["goccl"].parameters()).detach()
    theirs = weights.clone()
    dist.broadcast(theirs, 0)
    assert torch.equal(weights, theirs), "the ranks' weights differ"
    return times


def report_scaling(rounds: int) -> None:
    print(f"{describe(SCALING_BATCH, SCALING_LAYERS)}, medians of {rounds} steps")
    cores, alone = physical_cores(), {}
    for size in (1, 2, 4, 8):
        if size > len(cores):
            print(f"{size} ranks: not run, since there are only {len(cores)} cores")
            continue
        steps = {name: median(each) for name, each in on_ranks(size, time_scaling, cores, rounds).items()}
        if size == 1:
            alone = steps
        ours, none = (f"{steps[name]:.1f} ms, {alone[name] / steps[name]:.1%}" for name in ("goccl", "none"))
        print(f"{size} ranks: {ours} efficient; without communication {none}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("mode", choices=["hidden", "core-share", "scaling"])
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="with cuda, ranks share one GPU")
    parser.add_argument("--rounds", type=int, help="samples of each step (default: 10, or 25 for scaling)")
    parser.add_argument("--seconds", type=float, default=10, help="how long core-share trains (default: 10)")
    arguments = parser.parse_args()
    if (arguments.rounds is not None and arguments.rounds < 1) or not arguments.seconds > 0:
        parser.error("--rounds and --seconds must be above 0")
    if arguments.mode == "scaling" and arguments.device != "cpu":
        parser.error("scaling is measured on CPUs")

    print(prepare(arguments.device == "cuda"))
    if arguments.mode == "hidden":
        report_overlap(arguments.device, arguments.rounds or 10)
    elif arguments.mode == "core-share":
        report_threads(arguments.device, arguments.seconds)
    else:
        report_scaling(arguments.rounds or 25)


if __name__ == "__main__":
    main()
