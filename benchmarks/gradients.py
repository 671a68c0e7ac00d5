"""Saves gradients of real training, for `goccl bench --data DIRECTORY`.

It fine-tunes distilgpt2 on this project's manual, and then saves the gradient of another batch for each rank. A file
has a sample of runs from all over the model, at the same places for every rank. It needs transformers.
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "distilbert/distilgpt2"
RANKS, STEPS, BATCH, LENGTH = 8, 8, 2, 128
RUN, RUNS = 1 << 16, 256


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path)
    directory = parser.parse_args().directory
    torch.manual_seed(0)
    text = "".join(page.read_text() for page in sorted(Path(__file__).parents[1].glob("docs/*/*.md")))
    tokens = torch.tensor(AutoTokenizer.from_pretrained(MODEL)(text, verbose=False)["input_ids"])
    model = AutoModelForCausalLM.from_pretrained(MODEL).train()
    optimizer = torch.optim.AdamW(model.parameters(), 5e-5)

    def backward() -> torch.Tensor:
        batch = torch.stack([tokens[at : at + LENGTH] for at in torch.randint(len(tokens) - LENGTH, (BATCH,))])
        optimizer.zero_grad()
        model(batch, labels=batch).loss.backward()
        return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])

    for _ in range(STEPS):
        count = backward().numel()
        optimizer.step()
    chosen = torch.randperm(count // RUN)[:RUNS]
    directory.mkdir(parents=True, exist_ok=True)
    for rank in range(RANKS):
        backward()[: count - count % RUN].view(-1, RUN)[chosen].numpy().tofile(directory / f"{rank}.f32")


if __name__ == "__main__":
    main()
