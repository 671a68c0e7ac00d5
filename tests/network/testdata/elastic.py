"""One host of the elastic campaign: URL DIRECTORY MODEL DEVICE SEED [STEPS].

It keeps a worker running until DIRECTORY/end exists, and wakes one that has been stopped. With STEPS, it is a worker.
A file DIRECTORY/POINT, with a signal's number, makes the next worker that reaches the point send itself that signal.
"""

import ctypes
import hashlib
import os
import random
import signal
import sys
import threading
import time
from pathlib import Path

import torch
import torch._dynamo
import torch.distributed.checkpoint as dcp

import goccl
from goccl.elastic import _shards, _snapshot

url, directory, kind, device = sys.argv[1], Path(sys.argv[2]), *sys.argv[3:5]
chance, last_step = random.Random(sys.argv[5]), int(sys.argv[6]) if sys.argv[6:] else None
if kind != "small":
    from transformers import GPT2LMHeadModel, TrainerCallback, TrainingArguments

    from goccl.elastic import Trainer


def say(*words):
    os.write(1, " ".join(map(str, words)).encode() + b"\n")


def report(step, model):
    digest = hashlib.sha256()
    for value in model.state_dict().values():
        digest.update(value.cpu().numpy())
    say("step", step, digest.hexdigest()[:16])


def add_point(point, owner, name, after=False):
    original = getattr(owner, name)

    def strike():
        try:
            number = int((directory / point).rename(directory / f"taken-{os.getpid()}").read_text())
        except FileNotFoundError:
            return
        threading.Timer(chance.random() / 1000, os.kill, (os.getpid(), number)).start()

    def wrapped(*arguments, **options):
        after or strike()
        result = original(*arguments, **options)
        after and strike()
        return result

    setattr(owner, name, wrapped)


def train_small():
    torch.manual_seed(0)
    nn = torch.nn
    layers = [nn.Linear(8, 512), nn.BatchNorm1d(512), nn.Dropout(), nn.Linear(512, 512), nn.Tanh(), nn.Linear(512, 8)]
    model = nn.Sequential(*layers).to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)

    def backward(_step, _shard):
        inputs = torch.randn(4, 8).to(device)
        (model(inputs) - inputs.sin()).square().mean().backward()

    saving = {} if last_step else {"checkpoint": directory / "saved", "checkpoint_every": 1}
    job = goccl.elastic.Job(url, model, state=[optimizer, scheduler], shards=7, **saving)
    for step in job.steps(last_step or 10**9, backward):
        optimizer.step()
        scheduler.step()
        report(step + 1, model)
        time.sleep(0 if last_step else 0.1)


def train_distilgpt2():
    class Report(TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            report(state.global_step, model)
            control.should_training_stop = state.global_step == last_step

    texts = torch.tensor(list(Path(os.__file__).read_bytes()[: 16 * 50])).view(-1, 16)
    arguments = TrainingArguments(
        directory,
        max_steps=10_000,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=3,
        save_strategy="no" if last_step else "steps",
        use_cpu=device == "cpu",
        disable_tqdm=True,
    )
    data = [{"input_ids": text, "labels": text} for text in texts]
    model = GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2")
    Trainer(model, arguments, train_dataset=data, callbacks=[Report()], job=url).train()


train = train_small if kind == "small" else train_distilgpt2
if last_step:
    train()
    sys.exit()
add_point("join", _snapshot.Snapshot, "send")
add_point("load", _snapshot.Snapshot, "load_into")
add_point("commit", _shards.Shards, "compute", after=True)
add_point("checkpoint", dcp, "save")
while not (directory / "end").exists():
    chance.random()
    if not (pid := os.fork()):
        ctypes.CDLL(None).prctl(1, signal.SIGKILL)  # PR_SET_PDEATHSIG
        train()
    say("started", pid)
    while os.WIFSTOPPED(status := os.waitpid(pid, os.WUNTRACED)[1]):
        time.sleep(chance.uniform(0, 8))
        os.kill(pid, signal.SIGCONT)
    say("exited", os.waitstatus_to_exitcode(status))
    time.sleep(chance.random())
