"""Keeps the calls of torch's PowerSGD and quantization hooks in one order on every rank.

These hooks make collectives in the callbacks of futures. They rely on a CUDA future, which is complete as soon as its
call is enqueued, so that its callbacks run before the hook returns. A CPU future's callbacks run later, in another
thread, and race with the next bucket's calls. Calls of equal size would then pair wrongly, with no error.
"""

from __future__ import annotations

import functools
from typing import Any

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from goccl._backend import backend_of

_HOOKS = "torch.distributed.algorithms.ddp_comm_hooks"


@functools.cache
def install() -> None:
    """Make those hooks finish each bucket before they return, on goccl's groups."""
    original = DistributedDataParallel.register_comm_hook

    @functools.wraps(original)
    def register_comm_hook(self: DistributedDataParallel, state: object, hook: Any) -> None:
        original(self, state, _make_blocking(hook) if _has_racing_callbacks(state, hook) else hook)

    DistributedDataParallel.register_comm_hook = register_comm_hook  # type: ignore[method-assign]


def _has_racing_callbacks(state: Any, hook: Any) -> bool:
    """Report whether this is a PowerSGD or quantization hook on a goccl group.

    Other hooks must not be made to block, since only a later bucket might complete their future.
    """
    if any(kind.__module__ == f"{_HOOKS}.powerSGD_hook" for kind in type(state).__mro__):
        group = state.process_group  # The state shows PowerSGD even inside fp16_compress_wrapper.
    elif getattr(hook, "__module__", None) == f"{_HOOKS}.quantization_hooks":
        group = state
    else:
        return False
    return backend_of(group or dist.group.WORLD) is not None


def _make_blocking(hook: Any) -> Any:
    @functools.wraps(hook)  # DDP checks the hook's name and signature.
    def blocking_hook(state: object, bucket: Any) -> Any:
        future = hook(state, bucket)
        if not future.done():  # Waiting for a complete CUDA future would only hold up the current stream.
            future.wait()
        return future

    return blocking_hook
