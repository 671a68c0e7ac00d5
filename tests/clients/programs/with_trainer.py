"""Hugging Face's Trainer, as it is written for a GPU per rank."""

import sys

import task
import torch
import torch.distributed as dist
from transformers import Trainer, TrainingArguments


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.network = task.network()

    def forward(self, rows):
        losses.append(task.loss_of(self.network, rows))
        return {"loss": losses[-1]}


backend, losses = sys.argv[1], []
if backend != "nccl":  # Trainer's own choice
    task.register(backend)
    dist.init_process_group(backend)
arguments = TrainingArguments(
    output_dir="output",
    per_device_train_batch_size=task.share().shape[1],
    ddp_find_unused_parameters=False,
    train_sampling_strategy="sequential",
    num_train_epochs=1,
    optim="sgd",
    learning_rate=task.LEARNING_RATE,
    lr_scheduler_type="constant",
    max_grad_norm=0,
    save_strategy="no",
    disable_tqdm=True,
)
Trainer(Model(), arguments, train_dataset=[{"rows": row} for row in task.batches().flatten(0, 1)]).train()
assert dist.get_backend() == backend
task.report(task.mean_over_ranks([loss.detach() for loss in losses]))
dist.destroy_process_group()
