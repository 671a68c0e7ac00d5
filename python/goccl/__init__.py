"""Collective communication for CPUs and GPUs.

Importing this package makes ``torch.distributed.init_process_group("goccl")`` work, and `Communicator` needs no torch.
It does not import torch, load a native library or start a thread.
"""

# The package only translates. It has two halves, which both end in the C API, goccl.h:
#
# - For goccl.Communicator, start at _communicator.py. _calls.py and _arrays.py turn its arguments into calls, and
#   _capi.py makes those through ctypes. python/glue is a fast path in C for calls on plain host arrays.
# - For torch, start at _torch.py, which registers the backend. The backend itself is C++, in torchext/, and
#   _extension.py compiles it. _coalescing.py, _ddp_hooks.py, _lazy_views.py and _recovery.py patch torch for it.
#   _quantized.py adds lossy calls, which _gradients.py and _feedback.py apply to a model.
#
# goccl.elastic is built on the first half, for torch's models.

import importlib
from typing import TYPE_CHECKING

from goccl import _import_hook, _paths, _torch, _version, checkpoint
from goccl._calls import PreMulSum as CustomRedOp
from goccl._calls import RedOp, group, group_end, group_start
from goccl._capi import Error
from goccl._communicator import Communicator
from goccl._compress import compress_gradients
from goccl._device import DevComm as DevCommResource
from goccl._device import NCCLDevCommRequirements, NCCLTeam
from goccl._ids import UniqueId, get_unique_id
from goccl._memory import mem_alloc, mem_free, shared_empty
from goccl._options import CommShrinkFlag, CommSuspendFlag, Config, NcclCommMemStat, NCCLConfig
from goccl._quantized import quantized_all_reduce, quantized_reduce_scatter
from goccl._recovery import failed_ranks
from goccl._resources import RegisteredBuffer as RegisteredBufferHandle
from goccl._resources import WaitSignalDesc, WindowFlag
from goccl._resources import Window as RegisteredWindowHandle
from goccl._types import NcclDataType

if not TYPE_CHECKING:  # A type checker would then accept any name. For it, write `import goccl.elastic`.

    def __getattr__(name: str) -> object:
        if name != "elastic":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return importlib.import_module("goccl.elastic")  # It imports torch.


__all__ = [
    "AVG",
    "BFLOAT16",
    "CHAR",
    "DOUBLE",
    "FLOAT",
    "FLOAT8E4M3",
    "FLOAT8E5M2",
    "FLOAT16",
    "FLOAT32",
    "FLOAT64",
    "HALF",
    "INT",
    "INT8",
    "INT32",
    "INT64",
    "MAX",
    "MIN",
    "PROD",
    "SUM",
    "UINT8",
    "UINT32",
    "UINT64",
    "CommShrinkFlag",
    "CommSuspendFlag",
    "Communicator",
    "Config",
    "CustomRedOp",
    "DevCommResource",
    "Error",
    "NCCLConfig",
    "NCCLDevCommRequirements",
    "NCCLTeam",
    "NcclCommMemStat",
    "NcclDataType",
    "RedOp",
    "RegisteredBufferHandle",
    "RegisteredWindowHandle",
    "UniqueId",
    "WaitSignalDesc",
    "WindowFlag",
    "checkpoint",
    "compress_gradients",
    "failed_ranks",
    "get_unique_id",
    "group",
    "group_end",
    "group_start",
    "library_path",
    "mem_alloc",
    "mem_free",
    "quantized_all_reduce",
    "quantized_reduce_scatter",
    "shared_empty",
]
__version__ = _version.read_version(_paths.HEADERS)

SUM, PROD, MAX, MIN, AVG = RedOp.SUM, RedOp.PROD, RedOp.MAX, RedOp.MIN, RedOp.AVG
INT8, UINT8, INT32, UINT32, INT64, UINT64, FLOAT16, FLOAT32, FLOAT64, BFLOAT16, FLOAT8E4M3, FLOAT8E5M2 = NcclDataType
CHAR, INT, HALF, FLOAT, DOUBLE = INT8, INT32, FLOAT16, FLOAT32, FLOAT64


def library_path() -> str:
    """Return the path of goccl's drop-in ``libnccl.so.2``."""
    return str(_paths.built("lib/libnccl.so.2"))


_import_hook.after_import("torch.distributed", _torch.register)
