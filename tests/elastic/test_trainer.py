"""goccl.elastic.Trainer, beside Hugging Face's own."""

import json
import signal
import time

import pytest
import torch

import goccl
from single_process import assert_trained_alike
from workers import digest

pytest.importorskip("transformers")
STEPS = 27


def fine_tune(say, url, directory, dropout, plain=False, waits_for=None):
    import transformers

    class Watch(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            say("step", state.global_step, 1)
            if waits_for and state.global_step > 8 and not waits_for.exists():
                time.sleep(0.5)

    torch.manual_seed(0)
    drops = {"resid_pdrop": dropout, "embd_pdrop": dropout, "attn_pdrop": dropout}
    config = transformers.GPT2Config(vocab_size=50, n_positions=8, n_embd=16, n_layer=1, n_head=2, **drops)
    model, texts = transformers.GPT2LMHeadModel(config), torch.randint(50, (29, 8))
    before = {name: value.clone() for name, value in model.state_dict().items()}
    labels = texts.where(texts > 10, -100)  # Batches then have unequal weights.
    data = [{"input_ids": text, "labels": label} for text, label in zip(texts, labels, strict=True)]
    arguments = transformers.TrainingArguments(
        directory,
        per_device_train_batch_size=3,
        gradient_accumulation_steps=4,
        num_train_epochs=STEPS // 3,
        learning_rate=0.1,
        optim="sgd",
        warmup_steps=2,
        logging_steps=2,
        save_steps=9,
        use_cpu=True,
        disable_tqdm=True,
    )
    kind, job = (transformers.Trainer, {}) if plain else (goccl.elastic.Trainer, {"job": url})
    trainer = kind(model, arguments, train_dataset=data, callbacks=[Watch()], **job)
    trainer.train()
    torch.save((before, model.state_dict()), directory / "weights.pt")
    say("end", trainer.state.global_step, digest(model))


def history(directory):
    return json.loads((directory / f"checkpoint-{STEPS}/trainer_state.json").read_text())["log_history"]


def test_it_trains_as_the_plain_trainer_does(cluster, tmp_path):
    runs = [
        cluster.start(fine_tune, directory=tmp_path / str(plain), dropout=0, plain=plain) for plain in (False, True)
    ]
    for run in runs:
        run.finish()
    assert_trained_alike(torch.load(tmp_path / "False/weights.pt")[1], *torch.load(tmp_path / "True/weights.pt"), 1e-3)
    assert history(tmp_path / "False") == [pytest.approx(entry, rel=1e-4) for entry in history(tmp_path / "True")]


def test_its_schedule_data_logs_and_saves_carry_on(cluster, tmp_path):
    alone = cluster.start(fine_tune, name="alone", directory=tmp_path / "alone", dropout=0.1)
    options = {"directory": tmp_path / "shared", "dropout": 0.1, "waits_for": tmp_path / "joined"}
    workers = [cluster.start(fine_tune, **options) for _ in range(2)]
    for worker in workers:
        worker.await_steps(1, count=1)
    first, second = sorted(workers, key=lambda worker: worker.said("step")[0])
    first.signal(signal.SIGKILL)
    options["waits_for"].touch()
    assert second.finish().said("end") == alone.finish().said("end")
    assert history(tmp_path / "shared") == history(tmp_path / "alone")
