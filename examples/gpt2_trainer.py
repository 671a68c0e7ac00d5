"""Fine-tunes distilgpt2 on Python's language reference, with Hugging Face's Trainer.

torchrun --nproc-per-node 2 examples/gpt2_trainer.py
"""

import os
import tempfile

import torch
import torch.distributed as dist
from torch import Tensor
from transformers import PreTrainedModel, Trainer, TrainingArguments

from common import job
from gpt2_accelerate import BATCH, LEARNING_RATE, pretrained


def train(device: torch.device, model: PreTrainedModel, rows: Tensor) -> None:
    if device.type == "cuda":
        os.environ["LOCAL_RANK"] = str(device.index)  # Trainer takes it for the number of a GPU.
    labels = rows.clone()
    labels[:, 0] = -100  # Nothing predicts a row's first token, so Trainer must not count it in the mean.
    dataset = [{"input_ids": row, "labels": label} for row, label in zip(rows, labels, strict=True)]
    with tempfile.TemporaryDirectory() as directory:
        arguments = TrainingArguments(  # It adopts the default group: leave ddp_backend out.
            output_dir=directory,
            use_cpu=device.type == "cpu",
            per_device_train_batch_size=BATCH // dist.get_world_size(),
            ddp_find_unused_parameters=False,
            train_sampling_strategy="sequential",
            num_train_epochs=1,
            optim="sgd",
            learning_rate=LEARNING_RATE,
            lr_scheduler_type="constant",
            max_grad_norm=0,
            logging_steps=1,
            save_strategy="no",
            disable_tqdm=True,
        )
        Trainer(model, arguments, train_dataset=dataset).train()


if __name__ == "__main__":
    with job() as device:
        train(device, *pretrained())
