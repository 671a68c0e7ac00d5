"""A mixture of experts, one on each rank. An uneven all-to-all takes each token to its expert, and another back.

torchrun --nproc-per-node 4 examples/experts.py
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from common import WIDTH, Block, error, job, my_batches, say, sgd, summary, weights


def exchange(rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
    arrived = rows.new_empty(sum(received), WIDTH)
    dist.all_to_all_single(arrived, rows, received, sent)
    return arrived


class Exchange(torch.autograd.Function):
    """An all-to-all whose gradients return the way that the rows came."""

    @staticmethod
    def forward(context: Any, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        context.reverse_splits = received, sent
        return exchange(rows, sent, received)

    @staticmethod
    def backward(context: Any, gradients: Tensor) -> tuple[Tensor, None, None]:
        return exchange(gradients, *context.reverse_splits), None, None


class Mixture(nn.Module):
    def __init__(self, rank: int, size: int) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.router = nn.Linear(WIDTH, size)
        torch.manual_seed(1 + rank)
        self.expert = Block()

    def forward(self, tokens: Tensor) -> Tensor:
        confidence, choice = self.router(tokens).softmax(1).max(1)
        order = choice.argsort()

        leaving = choice.bincount(minlength=self.router.out_features)
        arriving = torch.empty_like(leaving)
        dist.all_to_all_single(arriving, leaving)
        sent, received = leaving.tolist(), arriving.tolist()

        answers = self.expert(Exchange.apply(tokens[order], sent, received))
        answers = Exchange.apply(answers, received, sent)[order.argsort()]
        return tokens.lerp(answers, confidence[:, None])


def train(device: torch.device) -> dict[str, Tensor]:
    size = dist.get_world_size()
    model = Mixture(dist.get_rank(), size).to(device)
    optimizer = sgd(model)
    losses = []
    for inputs, targets in my_batches(device):
        optimizer.zero_grad()
        loss = error(model(inputs), targets)
        (loss / size).backward()
        for parameter in model.router.parameters():  # The expert has every rank's gradients already.
            assert parameter.grad is not None
            dist.all_reduce(parameter.grad)
        optimizer.step()
        losses.append(loss.detach())
    say(summary(losses))
    return weights(model)


if __name__ == "__main__":
    with job() as device:
        train(device)
