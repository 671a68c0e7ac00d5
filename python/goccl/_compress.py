"""The entry to _gradients.py, which `import goccl` must not load, since it imports torch."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch


def compress_gradients(model: torch.nn.Module, bits: int = 8) -> Any:
    """Make a DDP or FSDP2 model send its gradients in 8 or 4 bits. Call it on every rank, before the first step.

    It returns this rank's error feedback, which has `state_dict` and `load_state_dict`.
    """
    from goccl import _gradients

    return _gradients.install(model, bits)
