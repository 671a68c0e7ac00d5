"""Routes the gradients of DDP and FSDP2 through quantized calls."""

# DDP compares its hook's annotations with classes, so they must not be strings here.

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel

from goccl._feedback import ErrorFeedback
from goccl._quantized import quantized_all_reduce, quantized_reduce_scatter, require_backend

_QUANTIZABLE = (torch.float32, torch.float16, torch.bfloat16)


def install(model: torch.nn.Module, bits: int) -> ErrorFeedback:
    if bits not in (8, 4):
        raise ValueError(f"goccl: bits is {bits!r}; it must be 8 or 4")
    model = getattr(model, "_orig_mod", model)  # torch.compile's wrapper.
    if isinstance(model, DistributedDataParallel):
        return _install_in_ddp(model, bits)
    sharded = {name: module for name, module in model.named_modules() if isinstance(module, FSDPModule)}
    if not sharded:
        raise TypeError(f"goccl: a {type(model).__name__} is neither a DistributedDataParallel nor fully_shard's")
    return _install_in_fsdp(sharded, bits)


def _install_in_ddp(model: DistributedDataParallel, bits: int) -> ErrorFeedback:
    require_backend(model.process_group)
    names = {parameter: name for name, parameter in model.module.named_parameters()}
    feedback = ErrorFeedback({name: parameter.numel() for parameter, name in names.items()}, {})

    def quantized_hook(group: dist.ProcessGroup, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
        gradients, index = bucket.buffer(), bucket.index()
        if gradients.is_sparse or gradients.dtype not in _QUANTIZABLE:
            exact: torch.futures.Future[list[torch.Tensor]]
            exact = dist.all_reduce(gradients, dist.ReduceOp.AVG, group, async_op=True).get_future()
            return exact.then(lambda done: done.value()[0])
        layout = {}
        for parameter, gradient in zip(bucket.parameters(), bucket.gradients(), strict=True):
            start = int(gradient.storage_offset()) - int(gradients.storage_offset())
            layout[names[parameter]] = slice(start, start + gradient.numel())
        buffer = feedback.buffer(index, layout, gradients)
        work = quantized_all_reduce(gradients, dist.ReduceOp.AVG, group, async_op=True, bits=bits, feedback=buffer)

        def finish(done: torch.futures.Future[list[torch.Tensor]]) -> torch.Tensor:
            result = done.value()[0]
            feedback.note_gradients(index, result)
            return result

        finished: torch.futures.Future[torch.Tensor] = work.get_future().then(finish)
        return finished

    model.register_comm_hook(model.process_group, quantized_hook)
    return feedback


def _install_in_fsdp(modules: dict[str, Any], bits: int) -> ErrorFeedback:
    """Quantize between replicas if there are any, since that is the slow way. Otherwise quantize between shards."""
    meshes: dict[str, list[int]] = {}
    feedback = ErrorFeedback(dict.fromkeys(modules), meshes)
    for name, module in modules.items():
        sharded = next((p for p in module.parameters() if hasattr(p, "placements")), None)
        if sharded is None:
            continue
        mesh, replicated = sharded.device_mesh, sharded.placements[0].is_replicate()
        require_backend(mesh.get_group(0))
        meshes[name] = list(mesh.shape)
        sharding_group = mesh.get_group(1 if replicated else 0)
        if sharding_group not in feedback.sharding_groups:
            feedback.sharding_groups.append(sharding_group)
        if not replicated or mesh.size(0) == 1:
            module.set_custom_reduce_scatter(_ReduceScatter(name, feedback, bits))
        elif hasattr(module, "set_custom_all_reduce"):
            module.set_custom_all_reduce(_AllReduce(name, feedback, bits))
        else:
            raise NotImplementedError(f"goccl: torch {torch.__version__} cannot replace the all-reduce of HSDP")
    return feedback


class _Collective:
    """The base of what FSDP2 calls in place of its own collectives, for one module."""

    def __init__(self, name: str, feedback: ErrorFeedback, bits: int) -> None:
        self._name, self._feedback, self._bits = name, feedback, bits

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def _options(self, gradients: torch.Tensor) -> dict[str, Any]:
        buffer = self._feedback.buffer(self._name, {self._name: slice(gradients.numel())}, gradients)
        return {"bits": self._bits, "feedback": buffer}


class _ReduceScatter(_Collective):
    def __call__(
        self,
        output_tensor: torch.Tensor,
        input_tensor: torch.Tensor,
        group: dist.ProcessGroup,
        op: Any,
        async_op: bool = False,
    ) -> Any:
        options = self._options(input_tensor)
        self._feedback.note_gradients(self._name, input_tensor)
        return quantized_reduce_scatter(output_tensor, input_tensor, op, group, async_op, **options)


class _AllReduce(_Collective):
    def __call__(self, tensor: torch.Tensor, group: dist.ProcessGroup, op: Any) -> None:
        quantized_all_reduce(tensor, op, group, **self._options(tensor))
        self._feedback.note_gradients(self._name, tensor)
