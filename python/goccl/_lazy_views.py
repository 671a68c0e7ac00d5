"""Lets a lazily negated or conjugated view, such as ``z.conj().imag``, be a call's output.

torch's dispatcher resolves such a view by copying it, so a call's result would go to the copy. The backend can write to
the view itself. The kernels here pass it on for goccl's groups, and leave other groups to torch. They run only for
calls that have such a view.
"""

from __future__ import annotations

import functools
from typing import Any, cast

import torch
import torch.distributed as dist

from goccl import _extension

_KEYS = ("Negative", "Conjugate")

# Of the functional operators, only these write to an argument.
_FUNCTIONAL_WRITERS = (
    "all_gather_into_tensor_out",
    "all_reduce_",
    "all_reduce_coalesced_",
    "batch_p2p_ops",
    "broadcast_",
    "irecv",
    "reduce_scatter_tensor_out",
)
_FUNCTIONAL_WAITS = ("wait_tensor", "wait_tensors")


@functools.cache
def install() -> list[torch.library.Library]:
    """Register the kernels. They last as long as the result, which the cache keeps."""
    plain, functional = torch.library.Library("c10d", "IMPL"), torch.library.Library("_c10d_functional", "IMPL")
    for qualified in torch._C._dispatch_get_all_op_names():
        namespace, _, name = qualified.partition("::")
        if namespace == "c10d" and name.endswith("_"):
            _register(plain, name, _call)
        elif namespace == "_c10d_functional" and name in _FUNCTIONAL_WRITERS:
            _register(functional, name, _call)
        elif namespace == "_c10d_functional" and name in _FUNCTIONAL_WAITS:
            _register(functional, name, _wait)
    return [plain, functional]


def _register(library: Any, name: str, kernel: Any) -> None:
    operator = getattr(getattr(torch.ops, library.ns), name).default
    for key in _KEYS:
        if torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), key):
            continue  # torch, or another library, has dealt with it.
        fallback = torch.library.get_kernel(operator, key)
        later_keys = torch._C._dispatch_keyset_full_after(getattr(torch._C.DispatchKey, key))
        library.impl(name, functools.partial(kernel, operator, fallback, later_keys), key, with_keyset=True)


def _call(operator: Any, fallback: Any, later_keys: Any, keys: Any, *arguments: Any, **options: Any) -> Any:
    """Pass a lazy view on unresolved if the group is goccl's, and otherwise do what torch would have done."""
    names = (argument.name for argument in operator._schema.arguments)
    named = dict(zip(names, arguments, strict=False))  # Trailing defaults are left out.
    group = named.get("process_group", named.get("group_name"))
    if _is_goccl(group, "cuda" if keys.has(torch._C.DispatchKey.CUDA) else "cpu"):
        if "out" in options:  # The first argument is then only read, and torch refuses a lazy view there.
            arguments = (arguments[0].resolve_conj().resolve_neg(), *arguments[1:])
        return operator.redispatch(keys & later_keys, *arguments, **options)
    return fallback.call_boxed(keys, *arguments, **options)


def _wait(operator: Any, fallback: Any, later_keys: Any, keys: Any, tensors: Any) -> Any:
    """Wait for the view's call before torch copies the view, since torch finds the call by the tensor's storage."""
    operator.redispatch(keys & later_keys, tensors)
    return fallback.call_boxed(keys, tensors)


def _is_goccl(group: Any, device_type: str) -> bool:
    if isinstance(group, str):
        group = torch._C._distributed_c10d._resolve_process_group(cast("Any", group))
    elif isinstance(group, torch.ScriptObject):
        group = dist.ProcessGroup.unbox(group)
    device = torch.device(device_type)
    if device not in getattr(group, "_device_types", ()):
        return False
    backend = group._get_backend(device)
    backend = getattr(backend, "wrapped_pg", backend)  # TORCH_DISTRIBUTED_DEBUG=DETAIL wraps it.
    return isinstance(backend, _extension.load().Backend)
