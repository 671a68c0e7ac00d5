"""Registers the backend with torch.distributed. Every ``import torch`` may run this, so it stays light."""

from __future__ import annotations

import os
import sys
from typing import TYPE_CHECKING, Any

from goccl._backend import backend_of

if TYPE_CHECKING:
    from collections.abc import Sequence


def _create(group: Any, _options: object) -> Any:
    """Make the backend of a new process group. torch calls this."""
    from goccl import _coalescing, _ddp_hooks, _extension, _lazy_views, _recovery, _rendezvous

    _skip_flight_recorder()
    _offer_bucket_memory()
    _recovery.patch_shrink_group()
    _coalescing.install()
    _ddp_hooks.install()
    _lazy_views.install()
    ranks = group.global_ranks_in_group
    connect = not getattr(group, "enable_reconfigure", False)
    if connect:
        world = _world_backend(ranks, group.group_rank)
        if world is not None:
            return world.subgroup(group.store, ranks, group.timeout, group.group_id)
    if connect and not ranks:  # Only the default group comes with no list of ranks.
        parent = _rendezvous.take_parent(group.store)
        if parent is not None:
            return parent.subgroup(group.store, list(range(group.group_size)), group.timeout, group.group_id)
    create = _extension.load().create
    return create(group.store, group.group_rank, group.group_size, group.timeout, group.group_id, connect)


def _world_backend(ranks: Sequence[int], rank: int) -> Any:
    """Return the default group's goccl backend if `ranks` are ranks of that group, or else None.

    A new group that is made from it connects over its links, and so does not need the store.
    """
    import torch.distributed as dist

    if not ranks or not dist.is_initialized() or ranks[rank] != dist.get_rank():
        return None
    return backend_of(dist.group.WORLD)


def _join_at_server(url: str, **options: Any) -> Any:
    from goccl import _rendezvous

    return _rendezvous.join_at_server(url, **options)


def _skip_flight_recorder() -> None:
    """Newer torch records every call unless told not to, which costs more than a small call. Make that opt-in."""
    exempt = getattr(sys.modules["torch.distributed.distributed_c10d"], "_FR_SELF_RECORDING_BACKENDS", None)
    if isinstance(exempt, set) and not {"TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE"} & os.environ.keys():
        exempt.add("goccl")


def _offer_bucket_memory() -> None:
    """Have DDP take its buckets from the backend. torch's switch for that reaches NCCL too, so it needs no GPU here."""
    import torch

    if torch.cuda.device_count() == 0:
        os.environ.setdefault("DDP_DISABLE_COMM_MEM", "0")


def register() -> None:
    """Add the backend. torch's entry points call this too."""
    import torch.distributed as dist

    if dist.is_available() and not hasattr(dist.Backend, "GOCCL"):
        dist.Backend.register_backend("goccl", _create, extended_api=True, devices=["cpu", "cuda"])
        dist.register_rendezvous_handler("goccl", _join_at_server)
