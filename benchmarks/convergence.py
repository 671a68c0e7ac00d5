"""Trains a small language model under DDP with exact and with compressed gradients, and compares the losses.

The model predicts the bytes of Python's own standard library. The final loss is that of text which it has not seen.
It fails unless 8 bits end within the exact runs' range of their mean, and 4 bits within 1% of it.
"""

import argparse
import importlib.util
import itertools
import os
import statistics
import sys
import sysconfig
import time
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel

import goccl
from ranks import Times, on_ranks, prepare

RANKS, SEEDS = 2, range(3)
SIZES = {"cpu": (64, 2, 8, 64), "cuda": (256, 4, 32, 128)}  # width, layers, sequences for each rank, and their length
WAYS = ("exact", "8 bits", "4 bits", "bf16_compress_hook")
RUNS = list(itertools.product(SEEDS, WAYS))


class LanguageModel(nn.Module):
    def __init__(self, width: int, layers: int, length: int) -> None:
        super().__init__()
        self.bytes, self.places = nn.Embedding(256, width), nn.Parameter(torch.randn(length, width))
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, 0.0, batch_first=True, norm_first=True)
            for _ in range(layers)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 256))

    def forward(self, text: Tensor) -> Tensor:
        x = self.bytes(text[:, :-1]) + self.places
        mask = nn.Transformer.generate_square_subsequent_mask(x.shape[1], x.device)
        for layer in self.layers:
            x = layer(x, mask, is_causal=True)
        return nn.functional.cross_entropy(self.head(x).flatten(0, 1), text[:, 1:].flatten())


# A torch that was built without NCCL refuses that hook by its name, so it goes by another.
def in_bfloat16(group: dist.ProcessGroup, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    return default_hooks.bf16_compress_hook(group, bucket)


def train(group: dist.ProcessGroup, text: Tensor, way: str, seed: int, steps: int) -> list[float]:
    """Return each step's loss, and then the final one."""
    width, layers, batch, length = SIZES[text.device.type]
    torch.manual_seed(seed)
    model = DistributedDataParallel(LanguageModel(width, layers, length).to(text.device), process_group=group)
    if way.endswith("bits"):
        goccl.compress_gradients(model, bits=int(way[0]))
    elif way != "exact":
        model.register_comm_hook(model.process_group, in_bfloat16)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3 * 64 / width)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, optimizer.defaults["lr"], steps, pct_start=0.05)
    sequences = text[: len(text) - len(text) % (length + 1)].view(-1, length + 1).long()
    held_out = torch.arange(len(sequences)) % 100 == 0
    training, losses = sequences[~held_out], []
    for chosen in torch.randint(len(training), (steps, RANKS, batch))[:, group.rank()]:
        optimizer.zero_grad()
        loss = model(training[chosen])
        loss.backward()
        optimizer.step()
        schedule.step()
        losses.append(loss.detach())
    with torch.no_grad():
        all_losses = torch.stack([*losses, model.module(sequences[held_out])])
    dist.all_reduce(all_losses, dist.ReduceOp.AVG, group)
    return all_losses.tolist()


def train_all(join: Callable[[str], None], _barrier: object, device: str, steps: int) -> Times:
    """Each group of RANKS ranks takes an equal share of the runs."""
    join("goccl")
    group, groups = dist.new_subgroups(RANKS)
    everyone = dist.new_group(timeout=timedelta(hours=1))  # One group can finish minutes before another.
    assert isinstance(everyone, dist.ProcessGroup)
    source = b"".join(file.read_bytes() for file in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")))
    text = torch.frombuffer(bytearray(source), dtype=torch.uint8).to(device)
    losses = {}
    for seed, way in RUNS[dist.get_rank() // RANKS :: len(groups)]:
        start = time.monotonic()
        losses[f"{way}/{seed}"] = each = train(group, text, way, seed, steps)
        if group.rank() == 0:
            print(f"{way}, seed {seed}: {each[-1]:.4f} after {time.monotonic() - start:.0f} s", flush=True)
    shares: list[Times] = [{}] * dist.get_world_size()
    dist.all_gather_object(shares, losses, everyone)
    return {run: each for share in shares for run, each in share.items()}


def plot(losses: Times, file: Path) -> None:
    from matplotlib.figure import Figure

    figure, window = Figure(figsize=(7, 4), layout="tight"), 20
    axes = figure.subplots()
    for way, style in zip(WAYS, ("-", "--", ":", "-."), strict=True):
        curve = torch.tensor([losses[f"{way}/{seed}"][:-1] for seed in SEEDS]).mean(0).unfold(0, window, window).mean(1)
        axes.plot(window * torch.arange(1, len(curve) + 1), curve, style, label=way)
    axes.set(xlabel="step", ylabel=f"training loss, as the mean of {len(SEEDS)} seeds and {window} steps")
    axes.legend()
    figure.savefig(file, metadata={"Date": None, "Creator": None} if file.suffix == ".svg" else None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("device", choices=list(SIZES))
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--plot", type=Path, help="draw the losses in this file; it needs matplotlib")
    arguments = parser.parse_args()
    if arguments.plot and not importlib.util.find_spec("matplotlib"):
        parser.error("--plot needs matplotlib")
    print(f"{RANKS} ranks;", prepare(arguments.device == "cuda"))
    most = max(len(os.sched_getaffinity(0)) // RANKS, 1)
    at_once = max(count for count in range(1, most + 1) if len(RUNS) % count == 0)
    losses = on_ranks(at_once * RANKS, train_all, arguments.device, arguments.steps)
    finals = {way: [losses[f"{way}/{seed}"][-1] for seed in SEEDS] for way in WAYS}
    means = {way: statistics.mean(each) for way, each in finals.items()}
    for way, each in finals.items():
        listed = " ".join(f"{loss:.4f}" for loss in each)
        print(f"{way:20}{listed}   mean {means[way]:.4f}, {100 * (means[way] / means['exact'] - 1):+.2f}%")
    if arguments.plot:
        plot(losses, arguments.plot)
    allowed = {"8 bits": max(finals["exact"]) - min(finals["exact"]), "4 bits": means["exact"] / 100}
    for way, limit in allowed.items():
        if not abs(means[way] - means["exact"]) < limit:
            sys.exit(f"{way} differ from the exact runs by {limit:.4f} or more")


if __name__ == "__main__":
    main()
