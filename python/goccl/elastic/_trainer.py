"""Hugging Face's Trainer, with a Job in place of its loop over the data."""

from __future__ import annotations

import functools
import warnings
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.trainer_callback import ExportableState, PrinterCallback, ProgressCallback
from transformers.trainer_utils import has_length

from goccl.elastic._job import Job

# What the Trainer keeps of its progress outside its TrainerState.
_COUNTERS = ("_tr_loss", "_total_loss_scalar", "_globalstep_last_logged", "_initial_global_step", "current_flos")


class Trainer(transformers.Trainer):  # type: ignore[misc]
    """It takes one more argument, `job="goccl://host:port/NAME"`.

    A step's shards are the `gradient_accumulation_steps` batches that one process would take. So the workers together
    train as the plain Trainer does on one device.
    """

    _is_first = True
    control: Any

    def __init__(self, *arguments: Any, job: str, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._url = job
        if self.args.world_size > 1 or self.args.n_gpu > 1:
            raise ValueError(
                "goccl: each worker of this Trainer is one process with one device; start it without "
                "torchrun, and name one GPU in CUDA_VISIBLE_DEVICES"
            )

    def is_world_process_zero(self) -> bool:
        return self._is_first

    def train(self, *arguments: Any, **options: Any) -> Any:
        # Reporters start on the first worker, and later on whichever takes its place.
        self._reporters = [callback for callback in self.callback_handler.callbacks if _is_reporter(callback)]
        for callback in self._reporters:
            self.remove_callback(callback)
        self._is_first = False
        try:
            return super().train(*arguments, **options)
        finally:
            self.callback_handler.callbacks += self._reporters

    def save_model(self, *arguments: Any, **options: Any) -> None:
        if self._is_first:
            super().save_model(*arguments, **options)

    def _save_checkpoint(self, *arguments: Any, **options: Any) -> None:
        if self._is_first:
            super()._save_checkpoint(*arguments, **options)

    def _follow(self, job: Job) -> None:
        self._is_first = self.state.is_world_process_zero = job.is_first
        while job.is_first and self._reporters:
            self.add_callback(reporter := self._reporters.pop(0))
            handler = self.callback_handler
            parts = {name: getattr(handler, name) for name in ("model", "processing_class", "optimizer")}
            reporter.on_train_begin(self.args, self.state, self.control, **parts)

    def _run_epoch(
        self, model: Any, train_dataloader: Any, trial: Any, ignore_keys_for_eval: Any, start_time: float, **_: Any
    ) -> None:
        """Run all epochs, since a worker that joins may land in any of them."""
        args, handler = self.args, self.callback_handler
        scaler = [self.accelerator.scaler] if self.accelerator.scaler else []
        job = Job(
            self._url,
            self.model,
            [self.optimizer, self.lr_scheduler, _Progress(self), *scaler],
            shards=args.gradient_accumulation_steps,
            checkpoint=None if args.save_strategy == "no" else Path(args.output_dir, "elastic"),
            seed=args.seed,
            mean=False,  # The Trainer has divided each batch's loss.
        )
        if args.gradient_accumulation_steps == 1:
            warnings.warn("goccl: gradient_accumulation_steps is 1, so only one worker has a batch", stacklevel=2)
        job.step, data = self.state.global_step, _Data(self, job, train_dataloader)

        def backward(step: int, shard: int) -> Any:
            batches, items = data.of_step(step)
            job.seed_generators(step, shard)
            self.current_gradient_accumulation_steps = len(batches)
            return self.training_step(model, dict(batches[shard]), items) if shard < len(batches) else None

        for step in job.steps(self.state.max_steps, backward):
            self._follow(job)
            epoch, in_epoch = divmod(step, data.steps_an_epoch)
            if step and not in_epoch:
                self.control = handler.on_epoch_begin(args, self.state, self.control)
            batches, _items = data.of_step(step)
            job.seed_generators(step, "update")
            grad_norm, learning_rate = self._update(model, job.loss, batches)
            self.state.epoch = epoch + min((in_epoch + 1) * args.gradient_accumulation_steps / len(train_dataloader), 1)
            report = functools.partial(
                self._maybe_log_save_evaluate,
                *(self._tr_loss, grad_norm, model, trial, epoch, ignore_keys_for_eval, start_time, learning_rate),
            )
            self.control = handler.on_step_end(args, self.state, self.control)
            report()
            if self.control.should_training_stop or in_epoch + 1 == data.steps_an_epoch:
                self.control = handler.on_epoch_end(args, self.state, self.control)
                report()
            if self.control.should_training_stop and job.step < self.state.max_steps:
                break
        self._follow(job)
        self.control.should_training_stop = True

    def _update(self, model: Any, loss: float, batches: list[Any]) -> tuple[Any, float]:
        """Return the gradients' norm, and the learning rate."""
        args, handler = self.args, self.callback_handler
        self.control = handler.on_step_begin(args, self.state, self.control)
        step_loss = torch.tensor(loss)
        if args.logging_nan_inf_filter and not step_loss.isfinite():
            step_loss = self._tr_loss / (1 + self.state.global_step - self._globalstep_last_logged)
        self._tr_loss += step_loss
        for batch in batches:
            self.current_flos += float(self.floating_point_ops(batch))
            self._track_num_input_tokens(batch)
        grad_norm = self._get_grad_norm(model, self._clip_grad_norm(model) if args.max_grad_norm > 0 else None)
        self.control = handler.on_pre_optimizer_step(args, self.state, self.control)
        self.optimizer.step()
        self.control = handler.on_optimizer_step(args, self.state, self.control)
        learning_rate = self._get_learning_rate()
        follows_a_metric = type(self.lr_scheduler).__name__ in ("ReduceLROnPlateau", "GreedyLR")
        if not self.accelerator.optimizer_step_was_skipped and not follows_a_metric:
            self.lr_scheduler.step()
        model.zero_grad()
        self.state.global_step += 1
        return grad_norm, learning_rate


def _is_reporter(callback: Any) -> bool:
    integration = any(base.__module__.startswith("transformers.integrations") for base in type(callback).__mro__)
    return integration or isinstance(callback, ProgressCallback | PrinterCallback)


class _Data:
    """The batches of any step, as the Trainer's data loader would give them."""

    def __init__(self, trainer: Trainer, job: Job, loader: Any) -> None:
        if not has_length(loader) or isinstance(loader.dataset, torch.utils.data.IterableDataset):
            raise TypeError("goccl: any worker must be able to read any batch, so train_dataset cannot be iterable")
        self._trainer, self._job, self._loader = trainer, job, loader
        self._shards = trainer.args.gradient_accumulation_steps
        self.steps_an_epoch: int = -(-len(loader) // self._shards)
        self._of_epoch = functools.lru_cache(1)(self._list_epoch)
        self.of_step = functools.lru_cache(1)(self._read_step)

    def _list_epoch(self, epoch: int) -> list[Any]:
        self._job.seed_generators("epoch", epoch)
        self._loader.set_epoch(epoch)
        return list(self._loader.batch_sampler)

    def _read_step(self, step: int) -> tuple[list[Any], Any]:
        """Read them all, since a loss is divided by the labels of the whole step."""
        epoch, in_epoch = divmod(step, self.steps_an_epoch)
        chosen = self._of_epoch(epoch)[in_epoch * self._shards :][: self._shards]
        self._job.seed_generators("data", step)
        batches = [self._loader.collate_fn([self._loader.dataset[index] for index in each]) for each in chosen]
        return batches, self._trainer._get_num_items_in_batch(batches, self._trainer.args.device)


class _Progress:
    """The part of a Trainer's state that is neither in its model nor in its optimizer."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer

    def _callbacks(self) -> list[Any]:
        callbacks = self._trainer.callback_handler.callbacks
        return [each for each in callbacks if isinstance(each, ExportableState) and not _is_reporter(each)]

    def state_dict(self) -> dict[str, Any]:
        return {
            "state": {name: value for name, value in vars(self._trainer.state).items() if "process_zero" not in name},
            "counters": {name: getattr(self._trainer, name, 0) for name in _COUNTERS},
            "callbacks": [callback.state().get("attributes", {}) for callback in self._callbacks()],
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        own = self._trainer.state
        limits = {"max_steps": own.max_steps, "num_train_epochs": own.num_train_epochs}  # A new run may be longer.
        vars(own).update(saved["state"] | limits)
        vars(self._trainer).update(saved["counters"])
        for callback, attributes in zip(self._callbacks(), saved["callbacks"], strict=False):
            vars(callback).update(attributes)
