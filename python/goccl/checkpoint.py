"""Lets a process be saved and moved: all of its communicators give up their sockets, and later meet again.

It covers `goccl.Communicator`, torch's process groups and the drop-in NCCL. Every rank's process calls both functions.
"""

from goccl import _capi

__all__ = ["prepare", "restore"]


def prepare() -> None:
    """Wait for unfinished calls, and give up every socket, shared mapping and GPU resource."""
    _capi.check(_capi.library().gocclCheckpointPrepare(_capi.interrupt()))


def restore() -> None:
    """Meet where the file at ``NCCL_CHECKPOINT_KVS_PATH`` says. After an error it can be called again."""
    _capi.check(_capi.library().gocclCheckpointRestore(_capi.interrupt()))
