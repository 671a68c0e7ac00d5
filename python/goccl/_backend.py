"""Finds goccl's backend in one of torch's process groups."""

from __future__ import annotations

from typing import Any


def backend_of(group: Any) -> Any:
    """Return the group's goccl backend, or None."""
    from goccl import _extension  # It imports torch, which `import goccl` must not do.

    found = (group._get_backend(device) for device in group._device_types)
    backends = (getattr(each, "wrapped_pg", each) for each in found)  # TORCH_DISTRIBUTED_DEBUG=DETAIL wraps it.
    return next((backend for backend in backends if isinstance(backend, _extension.load().Backend)), None)
