"""Patches torch so that the calls after a failed batch of coalesced calls still run."""

from __future__ import annotations

import contextlib
import functools
import inspect
from typing import TYPE_CHECKING, Any

from goccl._backend import backend_of

if TYPE_CHECKING:
    from collections.abc import Iterator


def _is_from_contextlib(function: Any) -> bool:
    return getattr(function, "__globals__", None) is vars(contextlib)


@functools.cache
def install() -> None:
    """Make torch's coalescing manager close its batch after an exception.

    torch leaves the batch open. Later collectives would join it, and return without having run.
    """
    import torch.distributed as dist

    c10d: Any = dist.distributed_c10d
    # Programs such as Megatron have imported the manager by name already. So it is changed from within: contextlib made
    # it, and keeps the generator that it wraps in a cell.
    helper = inspect.unwrap(c10d._coalescing_manager, stop=_is_from_contextlib)
    if not _is_from_contextlib(helper):  # Another library has replaced it.
        return
    (cell,) = helper.__closure__
    original = contextlib.contextmanager(cell.cell_contents)

    def manager(group: Any = None, *arguments: Any, **options: Any) -> Iterator[Any]:
        try:
            with original(group, *arguments, **options) as works:
                yield works
        except BaseException:
            group = group or c10d._get_default_group()
            backend = backend_of(group) if isinstance(group, dist.ProcessGroup) else None
            if backend is not None:
                c10d._world.pg_coalesce_state.pop(group, None)
                backend.cancel_coalescing()
            raise

    cell.cell_contents = manager
