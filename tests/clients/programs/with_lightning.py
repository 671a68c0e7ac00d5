"""Lightning, as it is written for a GPU per rank."""

import sys

import task
import torch
import torch.distributed as dist
from lightning import LightningModule, Trainer
from lightning.pytorch.strategies import DDPStrategy


class Model(LightningModule):
    def __init__(self):
        super().__init__()
        self.network = task.network()

    def training_step(self, inputs):
        losses.append(task.loss_of(self.network, inputs))
        return losses[-1]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), task.LEARNING_RATE)


backend, losses = sys.argv[1], []
task.register(backend)
trainer = Trainer(
    strategy=DDPStrategy(process_group_backend=backend),
    max_epochs=1,
    use_distributed_sampler=False,
    logger=False,
    enable_checkpointing=False,
)
trainer.fit(Model(), torch.utils.data.DataLoader(task.share(), batch_size=None))
assert dist.get_backend() == backend
task.report(task.mean_over_ranks([loss.detach() for loss in losses]))
dist.destroy_process_group()
