"""What the examples share: joining the job, a small model, its data and a training loop."""

import contextlib
from collections.abc import Iterable, Iterator

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

import goccl  # noqa: F401

WIDTH = 32
BLOCKS = 4
BATCH = 24  # over all ranks
STEPS = 12
LEARNING_RATE = 0.1
MOMENTUM = 0.9

Batch = tuple[Tensor, Tensor]


def local_device() -> torch.device:
    """Return the GPU that all ranks share, or else the CPU."""
    if not torch.cuda.is_available():
        return torch.device("cpu")
    torch.cuda.set_device(0)
    return torch.device("cuda", torch.cuda.current_device())


@contextlib.contextmanager
def job() -> Iterator[torch.device]:
    """Join the ranks that torchrun started, and yield this one's device."""
    device = local_device()
    dist.init_process_group("goccl")
    say(f"{dist.get_world_size()} ranks on {device.type}")
    yield device
    dist.destroy_process_group()


def say(text: str) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)


class Block(nn.Module):
    """The feed-forward half of a transformer layer."""

    def __init__(self) -> None:
        super().__init__()
        self.up = nn.Linear(WIDTH, 4 * WIDTH)
        self.down = nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        return x.add(self.down(self.up(x).tanh()))


def network() -> nn.Sequential:
    torch.manual_seed(0)
    return nn.Sequential(*(Block() for _ in range(BLOCKS)))


def batches(device: torch.device, part: int = 0, parts: int = 1) -> list[Batch]:
    """Return one part of every step's batch. The task is to learn the sine."""
    inputs = 2 * torch.randn(STEPS, BATCH, WIDTH, generator=torch.Generator().manual_seed(1))
    return [(x, x.sin()) for x in inputs.chunk(parts, dim=1)[part].to(device)]


def my_batches(device: torch.device) -> list[Batch]:
    return batches(device, dist.get_rank(), dist.get_world_size())


def error(outputs: Tensor, targets: Tensor) -> Tensor:
    return nn.functional.mse_loss(outputs.float(), targets)


def sgd(model: nn.Module) -> torch.optim.SGD:
    return torch.optim.SGD(model.parameters(), LEARNING_RATE, MOMENTUM)


def fit(model: nn.Module, optimizer: torch.optim.Optimizer, data: Iterable[Batch]) -> None:
    losses = []
    for inputs, targets in data:
        optimizer.zero_grad()
        loss = error(model(inputs), targets)
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    say(summary(losses))


def summary(losses: list[Tensor]) -> str:
    return f"loss {losses[0]:.3f} -> {losses[-1]:.3f} in {len(losses)} steps"


def weights(model: nn.Module) -> dict[str, Tensor]:
    """Return the model's state, gathering what is sharded. Every rank must call it."""
    state = model.state_dict()
    return {name: value.full_tensor() if isinstance(value, DTensor) else value for name, value in state.items()}
