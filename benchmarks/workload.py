"""The model that the training benchmarks train, and its steps."""

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ranks import Times, timed

WIDTH, LAYERS = 512, 10
BATCHES = {"cpu": (1, 32), "cuda": (4, 64)}  # sequences and their length, on each rank
WARM_UP = 2  # DDP rebuilds its buckets in the second step.


def transformer(layers: int = LAYERS) -> nn.TransformerEncoder:
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(WIDTH, 8, 4 * WIDTH, dropout=0.0, batch_first=True)
    return nn.TransformerEncoder(layer, layers)


def describe(batch: tuple[int, int], layers: int = LAYERS) -> str:
    with torch.device("meta"):
        parameters = sum(parameter.numel() for parameter in transformer(layers).parameters())
    return f"{parameters / 1e6:.1f}M parameters, {batch[0]} x {batch[1]} tokens a rank"


def inputs_of(rank: int, batch: tuple[int, int], device: str) -> Tensor:
    torch.manual_seed(1 + rank)
    return torch.randn(*batch, WIDTH, device=device)


def stepper(model: nn.Module, inputs: Tensor) -> Callable[[], None]:
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def step() -> None:
        optimizer.zero_grad()
        (model(inputs) - inputs).square().mean().backward()
        optimizer.step()
        if inputs.is_cuda:
            torch.cuda.synchronize()

    return step


def take_turns(models: dict[str, nn.Module], inputs: Tensor, rounds: int) -> Times:
    """Time a step of each model in each round, so that a slow spell of the machine touches them all."""
    steps = {name: stepper(model, inputs) for name, model in models.items()}
    times: Times = {name: [] for name in steps}
    for _ in range(WARM_UP + rounds):
        for name, step in steps.items():
            dist.barrier()
            times[name].append(timed(step))
    return {name: each[WARM_UP:] for name, each in times.items()}
