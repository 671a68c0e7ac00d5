"""Trains a digit classifier with DistributedDataParallel, on goccl and then on Gloo.

    torchrun --nproc-per-node 2 examples/ddp_digits.py

If there is a GPU, all ranks share it.
"""

import hashlib
import statistics
import sys
import time

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import goccl  # noqa: F401

EPOCHS = 6
BATCH = 48  # over all ranks
HELD_OUT = 357


def say(text: str) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)


def digits(device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    images, labels = load_digits(return_X_y=True)
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    return (torch.tensor(images).float() / 16)[order].to(device), torch.tensor(labels)[order].to(device)


def train(
    images: torch.Tensor, labels: torch.Tensor, group: dist.ProcessGroup | None, verbose: bool
) -> tuple[nn.Module, float]:
    """Return the trained model, and the median time of a step in milliseconds."""
    rank, size = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(64, 1024), nn.ReLU(), nn.Linear(1024, 512), nn.ReLU(), nn.Linear(512, 10))
    model = DistributedDataParallel(network.to(images.device), process_group=group)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    step_times = []
    for epoch in range(1, EPOCHS + 1):
        losses = []
        for batch, targets in zip(images.split(BATCH), labels.split(BATCH), strict=True):
            start = time.perf_counter()
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(batch[rank::size]), targets[rank::size])
            loss.backward()
            optimizer.step()
            losses.append(loss.item())  # This waits for the GPU.
            step_times.append(time.perf_counter() - start)
        if verbose:
            mean = torch.tensor(statistics.mean(losses))
            dist.all_reduce(mean, dist.ReduceOp.AVG)
            say(f"epoch {epoch}  loss {mean:.4f}")
    return network, 1000 * statistics.median(step_times)


def main() -> None:
    dist.init_process_group("goccl")
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", 0)
        torch.cuda.set_device(device)
    say(
        f"training on {dist.get_world_size()} ranks, on {torch.cuda.get_device_name() if device.index == 0 else 'CPUs'}"
    )

    images, labels = digits(device)
    network, ours = train(images[HELD_OUT:], labels[HELD_OUT:], None, verbose=True)
    accuracy = (network(images[:HELD_OUT]).argmax(1) == labels[:HELD_OUT]).float().mean()
    say(f"accuracy on {HELD_OUT} unseen digits: {accuracy:.1%}")

    weights = nn.utils.parameters_to_vector(network.parameters()).detach().cpu()
    digests = [""] * dist.get_world_size()
    dist.all_gather_object(digests, hashlib.sha256(weights.numpy().tobytes()).hexdigest()[:16])
    identical = len(set(digests)) == 1
    say(f"weights are {'identical' if identical else 'DIFFERENT'} on all ranks: {', '.join(digests)}")

    gloo = dist.new_group(backend="gloo")
    assert isinstance(gloo, dist.ProcessGroup)
    _, theirs = train(images[HELD_OUT:], labels[HELD_OUT:], gloo, verbose=False)
    say(f"median step: goccl {ours:.2f} ms, Gloo {theirs:.2f} ms ({theirs / ours:.1f}x)")
    dist.destroy_process_group()
    sys.exit(0 if identical else 1)


if __name__ == "__main__":
    main()
