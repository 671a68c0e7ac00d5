"""A server and workers of an elastic job, and the same training in plain torch."""

import hashlib
import multiprocessing
import os
import random
import signal
import subprocess
import time
from pathlib import Path

import torch
from torch import nn

import goccl
from harness import QUIET_ENV, TIMEOUT, ordered_sum

GOCCL = Path(__file__).resolve().parents[2] / "build/bin/goccl"
_context = multiprocessing.get_context("forkserver")  # harness has made it import torch.


class Network(nn.Module):
    """It has buffers, dropout, several buckets, a layer that few shards use, and one that none does."""

    def __init__(self, width=400):
        super().__init__()
        self.never, self.seldom = nn.Linear(8, 8), nn.Linear(8, 8)
        layers = [nn.Linear(8, width), nn.BatchNorm1d(width), nn.Dropout(0.2)]
        self.layers = nn.Sequential(*layers, nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 2 * width))

    def forward(self):
        x = torch.randn(4, 8).to(self.never.weight)
        return self.layers(self.seldom(x) if random.random() < 0.1 else x).float().square().mean()


def training(device="cpu", dtype=torch.float32, seed=0, **options):
    torch.manual_seed(seed)
    model = Network(**options).to(device, dtype)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    return model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.9)


def digest(model):
    values = (value.full_tensor() if hasattr(value, "full_tensor") else value for value in model.state_dict().values())
    return hashlib.sha256(b"".join(v.cpu().reshape(-1).view(torch.uint8).numpy().tobytes() for v in values)).hexdigest()


def in_plain_torch(steps, shards, **options):
    """Return the digest after so many steps. Only the seeds come from goccl."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    model, optimizer, scheduler = training(**options)
    seed = goccl.elastic.Job("goccl://127.0.0.1:1/unused", model, shards=1).seed_generators
    for step in range(steps):
        before, gradients = [buffer.clone() for buffer in model.buffers()], []
        for shard in reversed(range(shards)):  # So the buffers end as shard 0's.
            for buffer, value in zip(model.buffers(), before, strict=True):
                buffer.copy_(value)
            seed(step, shard)
            gradients.insert(0, torch.autograd.grad(model(), list(model.parameters()), allow_unused=True))
        for parameter, each in zip(model.parameters(), zip(*gradients, strict=True), strict=True):
            total = ordered_sum([(torch.zeros_like(parameter) if g is None else g).float() for g in each])
            mean = (total / total.new_tensor(shards)).to(parameter.dtype)
            parameter.grad = mean if any(g is not None for g in each) else None
        optimizer.step()
        scheduler.step()
    torch.set_num_threads(threads)
    return digest(model)


def train(say, url, shards=4, steps=10**9, job_options=None, before_backward=None, **options):
    """The usual worker. It says each step and each shard, and its digest at the end, however that comes."""
    model, optimizer, scheduler = training(**options)

    def backward(step, shard):
        say("shard", step, shard)
        if before_backward:
            before_backward(step, shard)
        model().backward()

    job = goccl.elastic.Job(url, model, state=[optimizer, scheduler], shards=shards, **(job_options or {}))
    try:
        for step in job.steps(steps, backward):
            optimizer.step()
            scheduler.step()
            say("step", step, job.workers)
    finally:
        say("end", job.step, digest(model))


def _run(directory, function, env, arguments):
    os.environ.update(QUIET_ENV, **env)
    os.dup2(os.open(directory / "log", os.O_WRONLY | os.O_APPEND), 2)
    torch.set_num_threads(1)
    with (directory / "said").open("a", buffering=1) as said:
        function(lambda *words: said.write(" ".join(map(str, words)) + "\n"), **arguments)


def eventually(check, describe=lambda: ""):
    deadline = time.monotonic() + TIMEOUT
    while not (result := check()):
        assert time.monotonic() < deadline, describe()
        time.sleep(0.01)
    return result


class Worker:
    def __init__(self, directory, function, env, arguments):
        self._directory = directory
        directory.mkdir()
        (directory / "said").touch()
        (directory / "log").touch()
        self.process = _context.Process(target=_run, args=(directory, function, env, arguments))
        self.process.start()

    @property
    def log(self):
        return (self._directory / "log").read_text()

    def said(self, word):
        lines = (line.split() for line in (self._directory / "said").read_text().split("\n")[:-1])
        return [tuple(int(w) if w.isdigit() else w for w in line[1:]) for line in lines if line[0] == word]

    def await_steps(self, workers, count=3):
        """Wait for further steps with so many workers."""
        before = len(self.said("step"))

        def reached():
            assert self.process.is_alive(), self.log
            return [each for _, each in self.said("step")[before:]][-count:] == [workers] * count

        eventually(reached, lambda: f"{self.said('step')[-5:]}\n{self.log}")
        return self

    def signal(self, number):
        os.kill(self.process.pid, number)

    def finish(self, status=0):
        self.process.join(TIMEOUT)
        assert self.process.exitcode == status, self.log
        return self


class Cluster:
    def __init__(self, directory):
        self._directory, self.workers, self.address = directory, [], "0"
        self.start_server()

    def start_server(self):
        self.server = subprocess.Popen([GOCCL, "serve", "--listen", self.address], stdout=subprocess.PIPE, text=True)
        self.address = self.server.stdout.readline().split()[-1]

    def kill_server(self):
        self.server.kill()
        self.server.wait()
        self.server.stdout.close()

    def start(self, function=train, env=None, name="job", **arguments):
        arguments["url"] = f"goccl://{self.address}/{name}"
        self.workers.append(Worker(self._directory / f"worker{len(self.workers)}", function, env or {}, arguments))
        return self.workers[-1]

    def close(self):
        for worker in self.workers:
            worker.process.kill()
            worker.process.join()
        self.kill_server()


def stop_and_check(workers, shards=4, **options):
    """End the job, and compare the last worker's weights with plain torch's."""
    for worker in workers:
        worker.signal(signal.SIGTERM)
    steps, got = max(worker.finish().said("end")[0] for worker in workers)
    assert got == in_plain_torch(steps, shards, **options)
