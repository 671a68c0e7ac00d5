"""Keeps a model's error feedback from one step to the next."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

if TYPE_CHECKING:
    from collections.abc import Hashable, Mapping

_VERSION = 1


class ErrorFeedback:
    """What this rank's quantized gradients have left out so far. Each rank saves and loads its own."""

    def __init__(self, sizes: Mapping[str, int | None]) -> None:
        """`sizes` has the elements of each part, or None where that is not known in advance."""
        self._sizes, self._ranks = sizes, dist.get_world_size()
        self._parts: dict[str, torch.Tensor] = {}  # Once a call has used one, it is a view of that call's buffer.
        self._buffers: dict[Hashable, tuple[Mapping[str, slice], torch.Tensor]] = {}
        self._finite: dict[Hashable, torch.Tensor] = {}  # By call, for the latest step.

    def buffer(
        self,
        call: Hashable,
        layout: Mapping[str, slice],
        gradients: torch.Tensor,
        group: dist.ProcessGroup | None = None,
    ) -> torch.Tensor:
        """Return the feedback for one of a step's calls. `layout` says where each part lies in `gradients`.

        Name the call's `group` if not all of its ranks would see an overflow. They then agree on it in the next step.
        """
        if call in self._finite:
            self._forget_after_overflow(group)
            self._finite = {}
        known, buffer = self._buffers.get(call, (None, None))
        if buffer is None or known != layout:  # DDP rebuilds its buckets after the first step.
            buffer = torch.zeros(gradients.numel(), dtype=torch.float32, device=gradients.device)
            self._buffers = {c: b for c, b in self._buffers.items() if b[0].keys().isdisjoint(layout)}
            self._buffers[call] = layout, buffer
            for name, place in layout.items():
                if name in self._parts and self._parts[name].numel() == buffer[place].numel():
                    buffer[place] = self._parts[name]
                self._parts[name] = buffer[place]
        return buffer

    def note_gradients(self, call: Hashable, gradients: torch.Tensor) -> None:
        """Take note of whether a call's gradients are finite, without waiting for the GPU."""
        self._finite[call] = gradients.sum(dtype=torch.float32).isfinite()

    def _forget_after_overflow(self, group: dist.ProcessGroup | None = None) -> None:
        """Zero the feedback if the latest step overflowed. It is skipped, and its finite gradients may be huge too."""
        if self._finite:
            finite = list(self._finite.values())
            keep = torch.stack([each.to(finite[0].device) for each in finite]).all().float()
            if group is not None:
                dist.all_reduce(keep, dist.ReduceOp.MIN, group)
            for _, buffer in self._buffers.values():
                buffer.mul_(keep.to(buffer.device))

    def state_dict(self) -> dict[str, Any]:
        """Return a copy, on the CPU. Call it between steps."""
        self._forget_after_overflow()
        return {
            "version": _VERSION,
            "ranks": self._ranks,
            "feedback": {name: part.to("cpu", copy=True) for name, part in self._parts.items()},
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from what `state_dict` returned. If that is refused, nothing changes."""
        if state.get("version") != _VERSION:
            raise ValueError(f"goccl: this is not error feedback of version {_VERSION}")
        for name, part in state["feedback"].items():
            if name not in self._sizes:
                raise ValueError(f"goccl: the error feedback has {name!r}, which this model lacks")
            if self._sizes[name] not in (None, part.numel()):
                raise ValueError(
                    f"goccl: the error feedback of {name!r} has {part.numel()} elements, not {self._sizes[name]}"
                )
        resharded = state.get("ranks") != self._ranks  # A sharded module's gradients then lie in another order.
        self._parts = {
            name: part.clone()
            for name, part in state["feedback"].items()
            if self._sizes[name] is not None or not resharded
        }
        self._buffers, self._finite = {}, {}
