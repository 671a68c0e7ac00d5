"""Fine-tunes distilgpt2 on Python's language reference, with accelerate.

torchrun --nproc-per-node 2 examples/gpt2_accelerate.py
"""

import os
from pydoc_data.topics import topics

import torch
from accelerate import Accelerator
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

from common import job, say, summary

MODEL = "distilbert/distilgpt2"
NO_DROPOUT = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}  # so that any number of ranks agree
STEPS = 3
BATCH = 4  # over all ranks
LENGTH = 16
LEARNING_RATE = 1e-3


def pretrained() -> tuple[PreTrainedModel, Tensor]:
    """Return the model, and rows of tokens. They repeat one batch, so that a few steps show the loss falling."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokens = tokenizer(topics["for"], truncation=True, max_length=BATCH * LENGTH).input_ids
    rows = torch.tensor(tokens).view(BATCH, LENGTH).repeat(STEPS, 1)
    return AutoModelForCausalLM.from_pretrained(MODEL, **NO_DROPOUT), rows


def train(device: torch.device, model: PreTrainedModel, rows: Tensor) -> None:
    if device.type == "cuda":
        os.environ["LOCAL_RANK"] = str(device.index)  # accelerate takes it for the number of a GPU.
    accelerator = Accelerator(cpu=device.type == "cpu")  # It adopts the default group.
    loader = DataLoader(TensorDataset(rows), BATCH // accelerator.num_processes)
    optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE)
    model, optimizer, loader = accelerator.prepare(model.train(), optimizer, loader)
    losses = []
    for (tokens,) in loader:
        optimizer.zero_grad()
        loss = model(tokens, labels=tokens).loss
        accelerator.backward(loss)
        optimizer.step()
        losses.append(accelerator.gather(loss.detach()).mean())
    accelerator.wait_for_everyone()
    say(summary(losses))


if __name__ == "__main__":
    with job() as device:
        train(device, *pretrained())
