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

    def __init__(self, sizes: Mapping[str, int | None], meshes: Mapping[str, list[int]]) -> None:
        """`sizes` has the elements of each part, or None for a sharded module. `meshes` has such a module's shape."""
        self._sizes, self._meshes = sizes, meshes
        self.sharding_groups: list[dist.ProcessGroup] = []  # Their ranks do not all see an overflow, and must agree.
        self._parts: dict[str, torch.Tensor] = {}  # Once a call has used one, it is a view of that call's buffer.
        self._buffers: dict[Hashable, tuple[Mapping[str, slice], torch.Tensor]] = {}
        self._finite: dict[Hashable, torch.Tensor] = {}  # By call, for the latest step.

    def buffer(self, call: Hashable, layout: Mapping[str, slice], gradients: torch.Tensor) -> torch.Tensor:
        """Return the feedback for one of a step's calls. `layout` says where each part lies in `gradients`."""
        if call in self._finite:
            self._end_step(gradients.device)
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

    def _end_step(self, device: torch.device) -> None:
        """Forget everything after an overflow. The step's finite gradients may be huge too, and it will be skipped."""
        keep = torch.stack([each.to(device) for each in self._finite.values()]).all().float()
        self._finite = {}
        for group in self.sharding_groups:
            dist.all_reduce(keep, dist.ReduceOp.MIN, group)
        for part in [buffer for _, buffer in self._buffers.values()] or self._parts.values():
            part.mul_(keep.to(part.device))

    def state_dict(self) -> dict[str, Any]:
        """Return a copy, on the CPU. Call it between steps."""
        return {
            "version": _VERSION,
            "feedback": {name: part.to("cpu", copy=True) for name, part in self._parts.items()},
            "finite": {call: bool(finite) for call, finite in self._finite.items()},
            "meshes": dict(self._meshes),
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
        self._parts = {  # On another mesh, a sharded module's gradients lie in another order.
            name: part.clone()
            for name, part in state["feedback"].items()
            if state["meshes"].get(name) == self._meshes.get(name)
        }
        self._buffers = {}
        self._finite = {}
        # On another mesh, some ranks may have loaded nothing, and would not join the agreement on an overflow.
        if state["meshes"] == self._meshes:
            self._finite = {call: torch.tensor(finite) for call, finite in state["finite"].items()}
