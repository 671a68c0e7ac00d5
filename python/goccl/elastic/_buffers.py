"""Gives every shard the step's buffers, such as batch norm's, and keeps what shard 0 makes of them."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING

import torch

from goccl.elastic._sums import local

if TYPE_CHECKING:
    import goccl

_log = logging.getLogger("goccl.elastic")


class Buffers:
    """Those of a model's buffers that are in its state_dict."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._places = [
            (module, name)
            for module in model.modules()
            for name, _ in module.named_buffers(recurse=False)
            if name not in module._non_persistent_buffers_set
        ]
        self._parameters = dict(model.named_parameters())
        self._caches = [(module, name) for module in model.modules() for name in module._non_persistent_buffers_set]
        self._warned = False
        self._before: list[torch.Tensor] = []
        self._after = torch.empty(0)  # Shard 0's, as bytes in host memory.

    def _current(self) -> list[torch.Tensor]:
        return [local(getattr(module, name).detach()) for module, name in self._places]  # A module may replace one.

    def remember(self) -> None:
        self._before = [buffer.clone() for buffer in self._current()]

    def reset(self, keep_changes: bool) -> None:
        """Undo what a shard has done to them."""
        current = self._current()
        for (_, name), now, before in zip(self._places, current, self._before, strict=True):
            if (now.shape, now.dtype) != (before.shape, before.dtype):
                raise ValueError(f"goccl: the buffer {name!r} has changed its shape or type; give it persistent=False")
        if keep_changes and current:
            self._after = torch.cat([buffer.reshape(-1).view(torch.uint8) for buffer in current]).cpu()
        for now, before in zip(current, self._before, strict=True):
            now.copy_(before)

    def versions_of_the_rest(self) -> list[tuple[str, int, int]]:
        """Describe the tensors that `reset` leaves as they are."""
        caches = ((name, getattr(module, name, None)) for module, name in self._caches)
        return [(name, id(t), t._version) for name, t in (*self._parameters.items(), *caches) if t is not None]

    def warn_of_changes(self, before: list[tuple[str, int, int]]) -> None:
        if not self._warned and (changed := set(before).difference(self.versions_of_the_rest())):
            self._warned = True
            _log.warning("goccl: a shard has changed %r, so the bits may depend on the workers", min(changed)[0])

    def share(self, comm: goccl.Communicator, root: int) -> None:
        if not self._places:
            return
        if comm.rank != root:
            self._after = torch.empty(sum(buffer.nbytes for buffer in self._before), dtype=torch.uint8, device="cpu")
        comm.broadcast(self._after, self._after, root)

    def apply(self) -> None:
        current = self._current()
        parts = self._after.split([buffer.nbytes for buffer in current]) if current else []
        for buffer, data in zip(current, parts, strict=True):
            buffer.copy_(data.clone().view(buffer.dtype).view(buffer.shape))  # The clone is aligned.
