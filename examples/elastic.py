"""Training that loses a rank to kill -9, goes on in the same processes, and takes a replacement back.

python examples/elastic.py [--victim RANK] [--device cuda]

It starts its own workers, since torchrun ends them all when one dies.
"""

import argparse
import multiprocessing
import os
import time
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import goccl

RANKS, STEPS, KILL_AT = 4, 30, 10
BATCH = 24  # Any number of survivors can share it evenly, so losing one does not change the result.


def network() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 1))


def loss_at(model: nn.Module, step: int, rank: int = 0, size: int = 1) -> Tensor:
    inputs = torch.randn(BATCH, 16, generator=torch.Generator().manual_seed(step))[rank::size]
    inputs = inputs.to(next(model.parameters()).device)
    return nn.functional.mse_loss(model(inputs), inputs.sum(1, keepdim=True).sin())


def join(store: dist.Store, generation: int, rank: int, size: int) -> None:
    dist.init_process_group("goccl", store=dist.PrefixStore(str(generation), store), rank=rank, world_size=size)


def shrink() -> None:
    """Replaces the default group with one of the survivors. If another dies meanwhile, all of them try again."""
    while failed := goccl.failed_ranks():
        try:
            dist.shrink_group(failed, shrink_flags=dist.distributed_c10d.SHRINK_ABORT)
        except dist.DistBackendError:
            continue
        return
    raise RuntimeError("the group failed, but no rank was lost")


def from_rank_0(value: int) -> int:
    tensor = torch.tensor([value * (dist.get_rank() == 0)])
    dist.all_reduce(tensor)
    return int(tensor)


def work(port: int, rank: int, device: str, replaces: bool) -> None:
    torch.set_num_threads(1)
    os.environ["TORCH_NCCL_BLOCKING_WAIT"] = "1"  # A failed call on a GPU then raises, and leaves the GPU usable.
    store = dist.TCPStore("127.0.0.1", port)
    model = network().to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)  # One with state would have to be broadcast too.
    if replaces:
        store.set("replacement", "ready")
    join(store, int(replaces), rank, RANKS)
    step, ddp = 0, None
    while step < STEPS:
        try:
            rank, size = dist.get_rank(), dist.get_world_size()
            if ddp is None:  # Survivors can be a step apart. DDP gives all of them rank 0's weights.
                ddp = DistributedDataParallel(model)
                step = from_rank_0(step)
                if rank == 0:
                    print(f"step {step}: training on {size} ranks", flush=True)
            optimizer.zero_grad()
            loss_at(ddp, step, rank, size).backward()
            grow = from_rank_0(size < RANKS and store.check(["replacement"]))
            optimizer.step()
        except RuntimeError as error:
            print(f"step {step}: {error}", flush=True)
            ddp = None
            shrink()
            continue
        step += 1
        if grow:
            ddp = None
            dist.destroy_process_group()
            join(store, 1, rank, size + 1)
        elif step >= KILL_AT and size == RANKS and not store.check(["replacement"]):
            store.set("kill", "now")  # This and the next case keep so small a model from finishing too soon.
            time.sleep(0.2)
        elif step == 2 * KILL_AT and size < RANKS:
            store.wait(["replacement"])
    if dist.get_rank() == 0:
        print(f"final loss {loss_at(model, STEPS).item():.6f}", flush=True)
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--victim", type=int, default=0, choices=range(RANKS))
    parser.add_argument("--device", default="cuda" if torch.cuda.device_count() else "cpu")
    arguments = parser.parse_args()
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, timeout=timedelta(minutes=5))

    def start(rank: int, replaces: bool = False) -> multiprocessing.process.BaseProcess:
        worker = multiprocessing.get_context("spawn").Process(
            target=work, args=(store.port, rank, arguments.device, replaces), daemon=True
        )
        worker.start()
        return worker

    workers = [start(rank) for rank in range(RANKS)]
    store.wait(["kill"])
    workers.pop(arguments.victim).kill()
    workers.append(start(RANKS - 1, replaces=True))
    for worker in workers:
        worker.join()
    if any(worker.exitcode for worker in workers):
        raise SystemExit("a survivor failed")


if __name__ == "__main__":
    main()
