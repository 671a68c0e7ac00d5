"""Training on workers that come and go. It ends with the same weights, bit for bit, however many there were.

python examples/elastic.py [--device cuda]

That starts a server and four workers, kills one, and starts another. To be one worker of your own job, run this on each
host, with the address of a `goccl serve`:

python examples/elastic.py --job goccl://HOST:29550/NAME
"""

import argparse
import hashlib
import subprocess
import sys
import time

import torch
from torch import Tensor, nn

import goccl.elastic

STEPS, SHARDS = 400, 8


def network() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Dropout(0.1), nn.Linear(64, 1))


def work(url: str, device: str, pause: float) -> None:
    model = network().to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)

    def backward(_step: int, _shard: int) -> Tensor:
        inputs = torch.randn(16, 16).to(device)  # The job has seeded the generator from the step and the shard.
        loss = nn.functional.mse_loss(model(inputs), inputs[:, :2].sum(1, keepdim=True).sin())
        loss.backward()
        return loss

    job, workers = goccl.elastic.Job(url, model, state=[optimizer, scheduler], shards=SHARDS), 0
    for step in job.steps(STEPS, backward):
        optimizer.step()
        scheduler.step()
        if job.is_first and job.workers != workers:
            print(f"step {step}: loss {job.loss:.4f}, training on {job.workers} workers", flush=True)
        workers = job.workers
        time.sleep(pause * (workers < 4))  # So small a model would be done before the others have started.
    weights = repr([parameter.tolist() for parameter in model.parameters()])
    print(f"final loss {job.loss:.6f}, weights {hashlib.sha256(weights.encode()).hexdigest()[:16]}", flush=True)


def demonstrate(device: str) -> None:
    def start(*arguments: str) -> subprocess.Popen[str]:
        started.append(subprocess.Popen([sys.executable, *arguments], stdout=subprocess.PIPE, text=True))
        return started[-1]

    def show_until(process: subprocess.Popen[str], words: str) -> str:
        for line in process.stdout or ():
            print(line, end="", flush=True)
            if words in line:
                return line
        raise SystemExit(f"a process ended before it said {words!r}")

    started: list[subprocess.Popen[str]] = []
    try:
        address = show_until(start("-m", "goccl", "serve", "--listen", "0"), "listening").split()[-1]
        worker = (__file__, f"--job=goccl://{address}/example", f"--device={device}", "--pause=0.2")
        first = start(*worker)
        show_until(first, "on 1 workers")
        others = [start(*worker) for _ in range(3)]
        show_until(first, "on 4 workers")
        others.pop().kill()
        others.append(start(*worker))
        for each in (first, *others):
            show_until(each, "final loss")
    finally:
        for process in started:
            process.kill()
            process.wait()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--job", help="be one worker of the job at this URL")
    parser.add_argument("--device", default="cuda" if torch.cuda.device_count() else "cpu")
    parser.add_argument("--pause", type=float, default=0, help="seconds after each step with fewer than four workers")
    given = parser.parse_args()
    torch.set_num_threads(1)
    work(given.job, given.device, given.pause) if given.job else demonstrate(given.device)
