"""Collective communication for CPUs and GPUs.

Importing this package makes ``torch.distributed.init_process_group("goccl")`` work, and `Communicator` needs no torch.
It does not import torch, load a native library or start a thread.
"""

from goccl import _paths, _torch, checkpoint
from goccl._calls import RedOp, group, group_end, group_start
from goccl._capi import Error
from goccl._communicator import (
    CommShrinkFlag,
    CommSuspendFlag,
    Communicator,
    Config,
    NcclCommMemStat,
    UniqueId,
    get_unique_id,
)
from goccl._recovery import failed_ranks
from goccl._resources import WaitSignalDesc, WindowFlag

__all__ = [
    "AVG",
    "MAX",
    "MIN",
    "PROD",
    "SUM",
    "CommShrinkFlag",
    "CommSuspendFlag",
    "Communicator",
    "Config",
    "Error",
    "NcclCommMemStat",
    "RedOp",
    "UniqueId",
    "WaitSignalDesc",
    "WindowFlag",
    "checkpoint",
    "failed_ranks",
    "get_unique_id",
    "group",
    "group_end",
    "group_start",
    "library_path",
]
__version__ = "0.1.0"

SUM, PROD, MAX, MIN, AVG = RedOp.SUM, RedOp.PROD, RedOp.MAX, RedOp.MIN, RedOp.AVG


def library_path() -> str:
    """Return the path of goccl's drop-in ``libnccl.so.2``."""
    return str(_paths.built("lib/libnccl.so.2"))


_torch.register_when_imported()
