"""Times an elastic job of two workers on CPUs.

steps     a step with no fault, beside DDP on goccl
recovery  from the loss of a worker to the next committed step
churn     the throughput with a kill and a join each minute, beside torchrun's restarts from checkpoints
"""

import argparse
import contextlib
import itertools
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import goccl.elastic
from ranks import Times, on_ranks, prepare, timed
from workload import describe, inputs_of, stepper, transformer

WORKERS, LAYERS, BATCH = 2, 4, (2, 32)
MINUTE, SAVE_EVERY = 60, 10  # Seconds.


def loss_of(model: nn.Module, inputs: Tensor) -> Tensor:
    loss: Tensor = (model(inputs) - inputs).square().mean()
    return loss


def elastic_steps(url: str) -> Iterator[int]:
    """Yield how many workers each step had."""
    model, inputs = transformer(LAYERS), [inputs_of(shard, BATCH, "cpu") for shard in range(WORKERS)]
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    job = goccl.elastic.Job(url, model, [optimizer], shards=WORKERS)
    for _ in job.steps(10**9, lambda _, shard: loss_of(model, inputs[shard]).backward()):
        optimizer.step()
        yield job.workers


def time_steps(join: Callable[[str], None], _barrier: object, url: str) -> Times:
    step: Callable[[], object]
    if url:
        steps = elastic_steps(url)
        while next(steps) < WORKERS:
            pass
        step = steps.__next__
    else:
        join("goccl")
        step = stepper(DistributedDataParallel(transformer(LAYERS)), inputs_of(dist.get_rank(), BATCH, "cpu"))
    return {"steps": [timed(step) for _ in range(30)][5:]}


def report_steps(url: str, _log: Path) -> None:
    """Each turn has new processes, since the two would change what malloc does for each other."""
    times: Times = {"elastic": [], "DDP": []}
    for turn in range(4):
        times["elastic"] += on_ranks(WORKERS, time_steps, f"{url}-{turn}")["steps"]
        times["DDP"] += on_ranks(WORKERS, time_steps, "")["steps"]
    for name, summary in (("best", min), ("median", statistics.median)):
        ours, theirs = summary(times["elastic"]), summary(times["DDP"])
        print(f"{name} step: {ours:.1f} ms, and {theirs:.1f} ms with DDP; {ours / theirs:.3f} times as long")


class Commit(NamedTuple):
    time: float
    pid: int
    step: int
    workers: int


def record(log: Path, step: int, workers: int) -> None:
    with log.open("a") as file:
        print(time.monotonic(), os.getpid(), step, workers, file=file)


def work(url: str, log: Path) -> None:
    for step, workers in enumerate(elastic_steps(url)):
        record(log, step, workers)


def work_under_torchrun(log: Path) -> None:
    dist.init_process_group("goccl")
    model, first, file = transformer(LAYERS), 0, log.with_suffix(".pt")
    if file.exists():
        first, weights = torch.load(file)
        model.load_state_dict(weights)
    take_step, saved = stepper(DistributedDataParallel(model), inputs_of(dist.get_rank(), BATCH, "cpu")), time.time()
    for step in itertools.count(first):
        take_step()
        record(log, step, WORKERS)
        if dist.get_rank() == 0 and time.time() > saved + SAVE_EVERY:
            torch.save((step + 1, model.state_dict()), file.with_suffix(".new"))
            file.with_suffix(".new").rename(file)
            saved = time.time()


def commits(log: Path, since: float = 0, pid: int | None = None) -> list[Commit]:
    rows = (line.split() for line in log.read_text().split("\n")[:-1])
    made = (Commit(float(at), *map(int, rest)) for at, *rest in rows)
    return [commit for commit in made if commit.time > since and pid in (None, commit.pid)]


def await_commits(log: Path, workers: int, count: int, pid: int | None = None) -> list[Commit]:
    since = time.monotonic()
    while len(found := [commit for commit in commits(log, since, pid) if commit.workers == workers]) < count:
        if time.monotonic() > since + 2 * MINUTE:
            sys.exit(f"no step of {workers} workers has come")
        time.sleep(0.1)
    return found


def seconds_a_step(made: list[Commit]) -> float:
    return (made[-1].time - made[0].time) / (made[-1].step - made[0].step)


@contextlib.contextmanager
def processes() -> Iterator[Callable[..., subprocess.Popen[str]]]:
    """Yield a function that starts Python. Whatever it has started is killed at the end."""

    def start(*arguments: object) -> subprocess.Popen[str]:
        command = [sys.executable, *map(str, arguments)]
        process = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        stack.callback(process.send_signal, signal.SIGINT if "torch.distributed.run" in command else signal.SIGKILL)
        return process

    with contextlib.ExitStack() as stack:
        yield start


def report_recovery(url: str, log: Path) -> None:
    with processes() as start:
        survivor = start(__file__, "--work", url, log)
        alone = seconds_a_step(await_commits(log, 1, 10)[2:])
        for number in 3 * [signal.SIGKILL] + 2 * [signal.SIGSTOP]:
            victim = start(__file__, "--work", url, log)
            together = seconds_a_step(await_commits(log, 2, 12, survivor.pid)[2:])
            lost = time.monotonic()
            victim.send_signal(number)
            await_commits(log, 1, 1)
            took = next(commit for commit in commits(log, lost) if commit.workers == 1).time - lost
            victim.kill()
            print(
                f"{number.name}: {took:.2f} s to the next commit; a step takes {together:.2f} s, or {alone:.2f} s alone"
            )


def report_churn(url: str, log: Path, minutes: int = 2) -> None:
    """A killed worker's replacement starts at once, and joins when it has imported torch."""
    with processes() as start:
        survivor = start(__file__, "--work", url, log)
        alone = seconds_a_step(await_commits(log, 1, 20)[5:])
        victim = start(__file__, "--work", url, log)
        usual = seconds_a_step(await_commits(log, 2, 100, survivor.pid)[5:])
        began = time.monotonic()
        for _ in range(minutes):
            victim.kill()
            victim = start(__file__, "--work", url, log)
            time.sleep(MINUTE)
        made = commits(log, began, survivor.pid)
        useful = sum(usual if commit.workers == WORKERS else alone for commit in made)
        print(f"elastic: {100 * len(made) * usual / (minutes * MINUTE):.1f}% of the throughput of two workers")
        print(f"elastic: {100 * useful / (minutes * MINUTE):.1f}% of that of the workers that were in the job")
    with processes() as start:
        options = ("--nproc-per-node=2", "--max-restarts=9", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0")
        start("-m", "torch.distributed.run", *options, "--local-addr=127.0.0.1", __file__, "--work", "", log)
        before = await_commits(log, 2, 200)
        usual = seconds_a_step(before[10:])
        for _ in range(minutes):
            os.kill(commits(log)[-1].pid, signal.SIGKILL)
            time.sleep(MINUTE)
        steps = commits(log)[-1].step - before[-1].step
        print(f"torchrun, saving every {SAVE_EVERY} s: {100 * steps * usual / (minutes * MINUTE):.1f}%")


def main() -> None:
    reports: dict[str, Callable[[str, Path], None]]
    reports = {"steps": report_steps, "recovery": report_recovery, "churn": report_churn}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", choices=reports)
    parser.add_argument("--work", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.work:
        url, log = arguments.work
        work(url, Path(log)) if url else work_under_torchrun(Path(log))
    print(f"{prepare(cuda=False)}; {describe(BATCH, LAYERS)}")
    with processes() as start, tempfile.TemporaryDirectory() as directory:
        address = next(start("-m", "goccl", "serve", "--listen", "0").stdout or iter("")).split()[-1]
        for name in [arguments.only] if arguments.only else reports:
            Path(directory, name).touch()
            reports[name](f"goccl://{address}/{name}", Path(directory, name))


if __name__ == "__main__":
    main()
