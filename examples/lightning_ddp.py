"""A Lightning model. Lightning makes the process group itself.

torchrun --nproc-per-node 2 examples/lightning_ddp.py
"""

import os

import torch
import torch.distributed as dist
from lightning import LightningModule, Trainer
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset

from common import BATCH, Batch, batches, error, local_device, network, say, sgd, weights


class Sine(LightningModule):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.network = network()

    def training_step(self, batch: Batch) -> Tensor:
        inputs, targets = batch
        loss = error(self.network(inputs), targets)
        self.log("loss", loss, sync_dist=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return sgd(self.network)


def train(device: torch.device) -> dict[str, Tensor]:
    ranks = int(os.environ["WORLD_SIZE"])
    # Unlike Trainer's `devices`, `parallel_devices` may name a GPU twice. A rank reads only its own entry.
    strategy = DDPStrategy(process_group_backend="goccl", parallel_devices=[device] * ranks)
    trainer = Trainer(
        strategy=strategy, max_epochs=1, use_distributed_sampler=False, logger=False, enable_checkpointing=False
    )
    inputs, targets = zip(*batches(torch.device("cpu"), trainer.local_rank, ranks), strict=True)
    model = Sine()
    trainer.fit(model, DataLoader(TensorDataset(torch.cat(inputs), torch.cat(targets)), BATCH // ranks))
    say(f"last loss {trainer.callback_metrics['loss']:.3f}")
    return weights(model.network)


if __name__ == "__main__":
    train(local_device())
    dist.destroy_process_group()
