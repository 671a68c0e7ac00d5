"""Runs a worker's backward passes for one step, and sums their gradients with the other workers'."""

from __future__ import annotations

import collections
import contextlib
import functools
import time
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

import torch

import goccl
from goccl.elastic import _order
from goccl.elastic._buffers import Buffers
from goccl.elastic._sums import Layout, Sum, local, shaped_like, sum_over_workers
from goccl.elastic._worker import Outcome, Task

if TYPE_CHECKING:
    from collections.abc import Callable, Sequence


class Shards:
    """The gradients of a step. A worker keeps one Sum for each subtree of the fixed order whose shards it has."""

    def __init__(self, model: torch.nn.Module, shards: int, divisor: int) -> None:
        # A backward pass tends to reach them in this order.
        self._parameters = [parameter for parameter in model.parameters() if parameter.requires_grad][::-1]
        self._layout, self._buffers, self._root = Layout(self._parameters), Buffers(model), range(shards)
        device = self._layout.device
        self._divisor = torch.full((), divisor, dtype=torch.float32, device=device)  # A GPU would invert a number.
        self._held: dict[range, Sum] = {}
        self._spare: list[Sum] = []
        self._result = Sum(self._layout)

        self._thread = ThreadPoolExecutor(1, "goccl elastic")
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._sent: list[Future[None]] = []  # One for each bucket that the thread has been given.

        # A gradient is taken for complete once it has been added to as often as in any shard so far.
        self._most_updates: list[int] | None = None
        self._may_overlap = True
        self._pass: _Pass | None = None
        self._hooks = [
            parameter.register_post_accumulate_grad_hook(functools.partial(self._note_update, index))
            for index, parameter in enumerate(self._parameters)
        ]

    def close(self) -> None:
        """Call it after the worker has been destroyed, which ends the thread's calls."""
        for hook in self._hooks:
            hook.remove()
        self._thread.shutdown(cancel_futures=True)

    def compute(self, task: Task, backward: Callable[[int], Any]) -> Outcome:
        """Compute this worker's shards, other than those that it may keep, and sum all shards."""
        if not task.keep:
            self._spare += self._held.values()
            self._held.clear()
        comm, outcome, self._sent = task.comm, Outcome(), []
        nodes = _order.subtrees(task.workers, self._root)
        done = {shard for node in self._held for shard in node}
        todo = [shard for shard, owner in enumerate(task.workers) if owner == comm.rank and shard not in done]

        def send(bucket: int) -> None:
            ready = torch.cuda.current_stream(self._layout.device).record_event() if self._stream else None
            own = {node: held.buckets[bucket] for node, held in self._held.items()}
            self._sent.append(self._thread.submit(self._sum_bucket, comm, nodes, own, bucket, ready))

        self._buffers.remember()
        began, untouched = time.perf_counter(), self._buffers.versions_of_the_rest()
        for shard in todo:
            outcome.discarded |= not self._run(shard, backward, send if shard == todo[-1] else None)
            self._buffers.reset(keep_changes=shard == 0)
        self._buffers.warn_of_changes(untouched)
        if self._stream and todo:
            torch.cuda.current_stream(self._layout.device).synchronize()
        outcome.busy = time.perf_counter() - began
        for bucket in range(len(self._sent), len(self._layout.buckets)):
            send(bucket)
        try:
            for sent in self._sent:
                sent.result()
            self._buffers.share(comm, root=task.workers[0])
        except goccl.Error:
            outcome.failed = True
            self._thread.submit(lambda: None).result()  # The other buckets fail at once.
        return outcome

    def _run(self, shard: int, backward: Callable[[int], Any], send: Callable[[int], None] | None) -> bool:
        """Add one shard to the held sums. Return False if a gradient changed after it had been added."""
        chain, node = _order.merges(shard, self._held, self._root)
        sums = [self._held.pop(other) for other in chain] or [self._spare.pop() if self._spare else Sum(self._layout)]
        self._held[node] = sums[-1]
        for parameter in self._parameters:
            parameter.grad = None
        self._pass = current = _Pass(self._parameters, self._layout, sums, is_new=not chain)
        if send and self._may_overlap and self._most_updates:
            current.overlap(self._most_updates, send)
        try:
            loss = backward(shard)
        finally:
            self._pass = None
        valid = current.finish(loss)
        self._spare += sums[:-1]
        most = [max(pair) for pair in zip(current.updates, self._most_updates or current.updates, strict=True)]
        self._may_overlap &= valid or most != self._most_updates  # Otherwise the user's code uses gradients.
        self._most_updates = most
        return valid

    def _note_update(self, index: int, _parameter: torch.Tensor) -> None:
        if self._pass:
            self._pass.note_update(index)

    def _sum_bucket(self, comm: goccl.Communicator, nodes: Any, own: Any, bucket: int, ready: Any) -> None:
        with torch.cuda.stream(self._stream) if self._stream else contextlib.nullcontext():
            if self._stream:
                self._stream.wait_event(ready)
            out = self._result.buckets[bucket]
            try:
                sum_over_workers(comm, nodes, own, out)
            except goccl.Error:
                comm.revoke()  # A failed CUDA call holds the stream until then.
                raise
            out.div_(self._divisor)

    def apply(self) -> float:
        """Give the model the committed gradients and buffers, and return the loss."""
        if self._stream:
            torch.cuda.current_stream(self._layout.device).wait_stream(self._stream)
        loss, *uses = self._result.tail.tolist()
        for parameter, gradient, used in zip(self._parameters, self._result.gradients, uses, strict=True):
            # The gradient is a new view, since the user may point it at other memory.
            parameter.grad = shaped_like(parameter, gradient.detach().to(parameter.dtype)) if used else None
        self._buffers.apply()
        return float(loss)


class _Watched(torch.Tensor):
    """A gradient that has been sent. An edit through `.data` would not show in its version, so any use counts."""

    uses = 0

    @classmethod
    def __torch_function__(cls, *arguments: Any, **options: Any) -> Any:
        cls.uses += 1
        tensor: Any = super()
        return tensor.__torch_function__(*arguments, **options)


class _Pass:
    """One shard's backward pass. Its gradients go into the first of the sums, and each sum then into the next."""

    def __init__(self, parameters: Sequence[Any], layout: Layout, sums: Sequence[Sum], is_new: bool) -> None:
        self._parameters, self._layout, self._sums, self._is_new = parameters, layout, sums, is_new
        self.updates = [0] * len(parameters)
        # For each gradient that was added early: what took its place, the gradient, and its version then.
        self._added: dict[int, tuple[Any, Any, int]] = {}
        self._uses_before = _Watched.uses
        self._merged = 0  # Buckets.
        self._expected: dict[int, int] = {}  # The updates after which a gradient is added early.

    def overlap(self, expected: list[int], send: Callable[[int], None]) -> None:
        """Send each bucket but the last as soon as its gradients have had the expected updates."""
        last = len(self._layout.buckets) - 1
        self._expected = {index: count for index, count in enumerate(expected) if self._layout.bucket_of[index] < last}
        self._missing, self._send = collections.Counter([*self._layout.bucket_of, last]), send
        for index, count in self._expected.items():
            if not count:
                self._add_early(index)

    def note_update(self, index: int) -> None:
        self.updates[index] += 1
        if self.updates[index] == self._expected.get(index):
            self._add_early(index)

    def _add_early(self, index: int) -> None:
        with torch.no_grad():
            self._add(index)
            parameter = self._parameters[index]
            gradient = parameter.grad
            if type(gradient) is torch.Tensor and not gradient.is_sparse:
                if self._is_new and gradient.dtype == torch.float32:  # Free it, so the next one reuses its memory.
                    gradient = self._sums[0].gradients[index].data
                parameter.grad = gradient.as_subclass(_Watched)
        self._added[index] = parameter.grad, gradient, 0 if gradient is None else gradient._version
        self._missing[self._layout.bucket_of[index]] -= 1
        while not self._missing[self._merged]:
            self._merge_next_bucket()
            self._send(self._merged - 1)

    def _add(self, index: int) -> None:
        parameter, target = self._parameters[index], self._sums[0].gradients[index]
        gradient = parameter.grad
        if gradient is None:  # Adding zero turns -0 into +0, as it would on another worker.
            target.zero_() if self._is_new else target.add_(0)
            return
        if gradient.is_sparse:
            gradient = gradient.to_dense()
        elif hasattr(gradient, "placements"):
            gradient = local(gradient.redistribute(placements=parameter.placements))
        target.copy_(gradient) if self._is_new else target.add_(gradient)

    def _merge_next_bucket(self) -> None:
        for lower, upper in zip(self._sums, self._sums[1:], strict=False):
            upper.buckets[self._merged].add_(lower.buckets[self._merged])
        self._merged += 1

    @torch.no_grad()
    def finish(self, loss: Any) -> bool:
        """Add what is left. Return whether the gradients that were added early are still the same."""
        valid = _Watched.uses == self._uses_before and all(
            self._parameters[index].grad is shown and (gradient is None or gradient._version == version)
            for index, (shown, gradient, version) in self._added.items()
        )
        for index in range(len(self._parameters)):
            if index not in self._added:
                self._add(index)
        tail = torch.tensor([0, *(p.grad is not None for p in self._parameters)], dtype=torch.float32, device="cpu")
        tail = tail.to(self._layout.device)
        tail[0] = 0 if loss is None else loss.full_tensor() if hasattr(loss, "full_tensor") else loss
        self._sums[0].tail.copy_(tail) if self._is_new else self._sums[0].tail.add_(tail)
        while self._merged < len(self._layout.buckets):
            self._merge_next_bucket()
        return valid
