"""Lets a torch job continue without a rank that it has lost."""

from __future__ import annotations

import functools
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from goccl._backend import backend_of

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


def failed_ranks(group: ProcessGroup | None = None, quorum: bool = True) -> list[int]:
    """Return the group's ranks that have exited, left or stopped answering, as `shrink_group` takes them.

    Every survivor must call it, and all get the same list. It works after the group has failed.

    Ranks that are only silent may be going on behind a network split. So it raises `DistBackendError` unless the
    survivors outnumber them, or are as many and include the lowest rank. With ``quorum=False`` it returns the list
    regardless, and the next `shrink_group` needs no majority either.
    """
    import torch.distributed as dist

    backend = backend_of(group or dist.distributed_c10d._get_default_group())
    if backend is None:
        raise ValueError("goccl: this process group has another backend")
    return list(backend.failed_ranks(bool(quorum)))


@functools.cache
def patch_shrink_group() -> None:
    """Correct what `shrink_group` does after a goccl backend has shrunk. torch offers no hook for that.

    Unpatched, it connects to the store again, although a lost rank 0 takes the store with it. It also registers the
    backend for only one device type, and confuses a group's ranks with global ranks.
    """
    import torch.distributed as dist

    c10d: Any = dist.distributed_c10d
    finalize, create = (
        getattr(c10d, name, None) for name in ("_finalize_shrunk_group", "_create_shrunk_process_group")
    )
    if finalize is None or create is None:
        return

    def create_with_old_store(backend: Any, ranks: list[int], metadata: dict[str, Any], *rest: Any) -> Any:
        if backend.name() == "goccl":
            store = metadata["store"]
            metadata = {**metadata, "store": SimpleNamespace(clone=lambda: store)}
        return create(backend, ranks, metadata, *rest)

    def finalize_fully(info: dict[str, Any], excluded: set[int], backend: Any, *rest: Any) -> Any:
        if backend.name() != "goccl":
            return finalize(info, excluded, backend, *rest)
        old = info["process_group"]
        devices = [device for device in old._device_types if old._get_backend(device).name() == "goccl"]
        ranks = [rank for i, rank in enumerate(dist.get_process_group_ranks(old)) if i not in excluded]
        group = finalize(info, excluded, backend, *rest)
        for device in devices:
            group._register_backend(device, dist.ProcessGroup.BackendType.CUSTOM, backend)
        group._set_default_backend(dist.ProcessGroup.BackendType.CUSTOM)
        c10d._world.pg_group_ranks[group] = {i if info["is_default_group"] else rank: i for i, rank in enumerate(ranks)}
        return group

    c10d._create_shrunk_process_group, c10d._finalize_shrunk_group = create_with_old_store, finalize_fully
