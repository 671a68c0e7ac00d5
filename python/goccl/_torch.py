"""Registers the backend with torch.distributed. Every ``import torch`` may run this, so it stays light."""

from __future__ import annotations

import os
import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from collections.abc import Sequence


def _create(group: Any, _options: object) -> Any:
    from goccl import _coalescing, _ddp_hooks, _extension, _lazy_views, _recovery, _served

    _skip_flight_recorder()
    _recovery.mend_shrinking()
    _coalescing.mend()
    _ddp_hooks.mend()
    _lazy_views.mend()
    ranks = group.global_ranks_in_group
    connect = not getattr(group, "enable_reconfigure", False)
    if connect and (world := _world(ranks, group.group_rank)) is not None:
        return world.subgroup(group.store, ranks, group.timeout, group.group_id)
    if connect and not ranks and (met := _served.take_parent(group.store)) is not None:
        return met.subgroup(group.store, list(range(group.group_size)), group.timeout, group.group_id)
    create = _extension.load().create
    return create(group.store, group.group_rank, group.group_size, group.timeout, group.group_id, connect)


def _world(ranks: Sequence[int], rank: int) -> Any:
    """The default group's goccl backend, if the ranks are its own. They then meet over its links, not the store."""
    import torch.distributed as dist

    if not ranks or not dist.is_initialized() or ranks[rank] != dist.get_rank():
        return None
    return backend_of(dist.group.WORLD)


def backend_of(group: Any) -> Any:
    """The group's goccl backend, or None."""
    from goccl import _extension

    found = (group._get_backend(device) for device in group._device_types)
    backends = (getattr(each, "wrapped_pg", each) for each in found)  # TORCH_DISTRIBUTED_DEBUG=DETAIL wraps it.
    return next((backend for backend in backends if isinstance(backend, _extension.load().Backend)), None)


def _meet(url: str, **options: Any) -> Any:
    from goccl import _served

    return _served.meet(url, **options)


def _skip_flight_recorder() -> None:
    """Newer torch records every call unless told not to, which costs more than a small call. Make that opt-in."""
    exempt = getattr(sys.modules["torch.distributed.distributed_c10d"], "_FR_SELF_RECORDING_BACKENDS", None)
    if isinstance(exempt, set) and not {"TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE"} & os.environ.keys():
        exempt.add("goccl")


def register() -> None:
    """Add the backend. torch's entry points call this too."""
    import torch.distributed as dist

    if dist.is_available() and not hasattr(dist.Backend, "GOCCL"):
        dist.Backend.register_backend("goccl", _create, extended_api=True, devices=["cpu", "cuda"])
        dist.register_rendezvous_handler("goccl", _meet)
