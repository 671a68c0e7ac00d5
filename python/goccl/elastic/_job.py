"""The training loop's side of an elastic job."""

from __future__ import annotations

import contextlib
import hashlib
import logging
import random
import signal
import sys
import threading
import zlib
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

import goccl
from goccl._ids import local_unique_id
from goccl.elastic._shards import Shards
from goccl.elastic._snapshot import Snapshot, traits_of
from goccl.elastic._sums import local
from goccl.elastic._terms import check_trainable, terms_of
from goccl.elastic._worker import Action, Outcome, Task, Worker

if TYPE_CHECKING:
    import os
    from collections.abc import Callable, Iterable, Iterator

    from goccl.elastic._checkpoints import Checkpoints

_log = logging.getLogger("goccl.elastic")


class Job:
    """One worker of a job whose workers may come and go. Every worker runs the same program.

    Args:
        url: `goccl://host:port/NAME`, where a `goccl serve` listens.
        model: It must not be wrapped in DDP.
        state: Whatever else training changes, such as the optimizer. Each has `state_dict` and `load_state_dict`.
        shards: How many parts a step's batch has. The result depends on this, and not on the workers.
        checkpoint: A directory that all workers can reach.
        checkpoint_every: Seconds between checkpoints.
        group: The process group of this worker's ranks, if it has several.
        seed: With the step and the shard, it seeds the random generators.
        mean: Whether the gradients are the mean over the shards, and not their sum.
    """

    def __init__(
        self,
        url: str,
        model: torch.nn.Module,
        state: Iterable[Any] = (),
        *,
        shards: int,
        checkpoint: str | os.PathLike[str] | None = None,
        checkpoint_every: float = 300,
        group: dist.ProcessGroup | None = None,
        seed: int = 0,
        mean: bool = True,
    ) -> None:
        self._state = [state] if hasattr(state, "state_dict") else list(state)
        self._url, self._model, self._group, self._shards = url, model, group, shards
        self._seed, self._mean, self._every = seed, mean, checkpoint_every if checkpoint is not None else 0
        self._device = check_trainable(model, self._state, group)
        if not checkpoint_every > 0:
            raise ValueError(f"goccl: checkpoint_every is {checkpoint_every!r}; it must be a number of seconds")
        Worker(url, "", shards, 0, self._every, None).destroy()  # This checks the arguments.
        self._computes_alike = True  # until it takes the state from a worker with other hardware or torch
        self._checkpoints: Checkpoints | None = None
        if checkpoint is not None:
            from goccl.elastic import _checkpoints  # torch's are slow to import.

            place = (group.rank(), group.size()) if group else (0, 1)
            self._checkpoints = _checkpoints.Checkpoints(checkpoint, *place)

        self.step = 0
        """How many steps the model has had. It can jump ahead when this worker joins."""
        self.loss = 0.0
        """The mean of what `backward` has returned for the latest step's shards, or its sum with `mean=False`."""
        self.workers = 0
        """How many took part in the latest step."""
        self.is_first = False
        """True on the one worker that should log and save. After a network split, it can briefly be true on two."""

    def steps(self, count: int, backward: Callable[[int, int], Any]) -> Iterator[int]:
        """Join the job, and yield each step that it commits, until it has had `count` in all.

        `backward(step, shard)` computes one shard's gradients, and may return its loss. At each yield, the model has
        the gradients of the whole step. After SIGTERM, this hands over and raises SystemExit.
        """
        with contextlib.ExitStack() as stack:
            shards = stack.enter_context(contextlib.closing(self._make_shards()))
            worker = self._make_worker(stack)
            yield from self._follow_tasks(worker, shards, count, backward)

    def _make_shards(self) -> Shards:
        check_trainable(self._model, self._state, self._group)
        self._take(copy=False)  # State that cannot be pickled must fail now, and not when another worker joins.
        for each in self._state:
            if isinstance(each, torch.amp.GradScaler):  # It starts at its first use, which a spare worker never makes.
                each.scale(torch.zeros((), device=self._device))
        return Shards(self._model, self._shards, self._shards if self._mean else 1)

    def _make_worker(self, stack: contextlib.ExitStack) -> Worker:
        terms, ranks = f"seed={self._seed}\nmean={self._mean}\n{terms_of(self._model, self._state)}", None
        if self._group and self._group.size() > 1:
            shared: list[Any] = [None] * self._group.size()
            dist.all_gather_object(shared, (terms, self._group.rank() or local_unique_id()), self._group)
            terms = "\n".join(dict.fromkeys(theirs for theirs, _ in shared))
            ranks = stack.enter_context(goccl.Communicator.init(len(shared), self._group.rank(), shared[0][1]))
        worker = Worker(self._url, terms, self._shards, self.step, self._every, ranks)
        stack.callback(worker.destroy)
        if threading.current_thread() is threading.main_thread():
            previous = signal.signal(signal.SIGTERM, lambda *_: worker.leave())
            stack.callback(signal.signal, signal.SIGTERM, signal.SIG_DFL if previous is None else previous)
        return worker

    def _follow_tasks(
        self, worker: Worker, shards: Shards, count: int, backward: Callable[[int, int], Any]
    ) -> Iterator[int]:
        def run_shard(shard: int) -> Any:
            self.seed_generators(self.step, shard)
            return backward(self.step, shard)

        parameters = list(self._model.parameters())
        trainable = [parameter.requires_grad for parameter in parameters]
        outcome, received, writer = Outcome(), None, None
        while self.step < count:
            task, outcome = worker.next(outcome), Outcome()
            self.is_first = task.first
            if self._checkpoints and task.first and writer != task.id:
                writer = task.id
                self._checkpoints.shut_out_others(writer)
            match task.action:
                case Action.RESTORE:
                    if self._checkpoints and (found := self._checkpoints.latest(after=self.step)):
                        self._load(found[1])
                    outcome.step = self.step
                case Action.COPY:
                    try:
                        received = self._copy(task)
                    except goccl.Error:
                        outcome.failed = True
                case Action.LOAD:
                    assert received
                    self._computes_alike &= self._load(received)
                    outcome.step, received = self.step, None
                case Action.COMPUTE:
                    if trainable != [parameter.requires_grad for parameter in parameters]:
                        raise ValueError("goccl: requires_grad has changed; change it only between calls of steps()")
                    outcome = shards.compute(task, run_shard)
                    if self._computes_alike:
                        outcome.fingerprint = _fingerprint(parameters[self.step % len(parameters)])
                    self.workers = task.comm.nranks
                case Action.APPLY:
                    self.loss, self.step = shards.apply(), task.step + 1
                    self.seed_generators(task.step, "update")
                    yield task.step
                    if self._checkpoints and (task.save or (task.first and self.step == count)):
                        self._checkpoints.save(self.step, lambda: self._take(copy=True), task.id, worker.holds_lease)
                case Action.LEAVE:
                    break
        if self._checkpoints:
            self._checkpoints.wait()
            if self._group:  # The first rank has the lease, which the last to finish writing needs.
                dist.barrier(self._group)
        if self.step < count:
            raise SystemExit(0)

    def seed_generators(self, *place: object) -> None:
        """Seed torch's, NumPy's and Python's from the job's seed and from `place`, alike on every worker."""
        seed = int.from_bytes(hashlib.blake2s(repr((self._seed, *place)).encode(), digest_size=8).digest(), "little")
        torch.default_generator.manual_seed(seed)  # torch.manual_seed would take far longer.
        if self._device.type == "cuda":
            torch.cuda.default_generators[self._device.index].manual_seed(seed)
        random.seed(seed)
        if numpy := sys.modules.get("numpy"):
            numpy.random.seed(seed % 2**32)

    def _copy(self, task: Task) -> Snapshot | None:
        own = task.comm.rank
        if task.workers[own] != own:
            return Snapshot.receive(task.comm, task.workers[own])
        if receivers := [worker for worker, source in enumerate(task.workers) if source == own != worker]:
            snapshot = self._take(copy=False)
            for receiver in receivers:
                snapshot.send(task.comm, receiver)
        return None

    def _traits(self) -> dict[str, Any]:
        return {**traits_of(self._device), "shards": self._shards, "the seed": self._seed}

    def _take(self, copy: bool) -> Snapshot:
        facts = {"step": self.step, "threads": torch.get_num_threads(), "traits": self._traits()}
        return Snapshot.take(self._model, self._state, facts, copy)

    def _load(self, snapshot: Snapshot) -> bool:
        """Return whether the worker that took it computes the same bits as this one."""
        facts = snapshot.load_into(self._model, self._state, self._device)
        self.step = facts["step"]
        torch.set_num_threads(facts["threads"])
        alike = True
        for name, own in self._traits().items():
            if (jobs := facts["traits"].get(name, own)) != own:
                alike = False
                _log.warning("goccl: %s is %s here, and was %s in the job, so the bits may differ", name, own, jobs)
        return alike


def _fingerprint(parameter: torch.Tensor) -> int:
    """Hash a few of its values. The result is never zero, which stands for no fingerprint."""
    values = local(parameter.detach()).reshape(-1)
    return 1 + zlib.crc32(repr(values[:: len(values) // 16 + 1].tolist()).encode())
