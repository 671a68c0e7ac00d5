"""Reductions of torch's tensors that send 8 or 4 bits a value."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from goccl._backend import backend_of

if TYPE_CHECKING:
    import torch
    import torch.distributed as dist


def require_backend(group: dist.ProcessGroup | None) -> Any:
    """Return the goccl backend of a group, or of the default one."""
    import torch.distributed as dist  # `import goccl` must not import torch.

    backend = backend_of(group or dist.distributed_c10d._get_default_group())
    if backend is None:
        raise ValueError(f'goccl: the process group has the backend "{dist.get_backend(group)}", not "goccl"')
    return backend


def _as_reduce_op(op: Any) -> dist.ReduceOp:
    import torch.distributed as dist

    return op if type(op) is dist.ReduceOp else dist.ReduceOp(dist.ReduceOp.SUM if op is None else op)


def quantized_all_reduce(
    tensor: torch.Tensor,
    op: Any = None,
    group: dist.ProcessGroup | None = None,
    async_op: bool = False,
    *,
    bits: int = 8,
    feedback: torch.Tensor | None = None,
) -> Any:
    """Do what torch.distributed.all_reduce does, with `bits` bits a value. `op` is SUM by default.

    `feedback` is a float32 tensor as large as `tensor`, which starts as zeros. Pass it to every call for the same
    quantity, so that what one call rounds away is added in the next.
    """
    return require_backend(group).quantized_allreduce(tensor, _as_reduce_op(op), async_op, bits, feedback)


def quantized_reduce_scatter(
    output: torch.Tensor,
    input: torch.Tensor,
    op: Any = None,
    group: dist.ProcessGroup | None = None,
    async_op: bool = False,
    *,
    bits: int = 8,
    feedback: torch.Tensor | None = None,
) -> Any:
    """Do the same for torch.distributed.reduce_scatter_tensor. `feedback` is as large as `input`."""
    backend = require_backend(group)
    return backend.quantized_reduce_scatter(output, input, _as_reduce_op(op), async_op, bits, feedback)
