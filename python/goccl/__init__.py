"""Collective communication for CPUs and GPUs.

Importing this package makes ``torch.distributed.init_process_group("goccl")`` work. It does not import torch, load a
native library or start a thread.
"""

from goccl import _paths, _torch
from goccl._recovery import failed_ranks

__all__ = ["failed_ranks", "library_path"]
__version__ = "0.1.0"


def library_path() -> str:
    """Return the path of goccl's drop-in ``libnccl.so.2``."""
    return str(_paths.built("lib/libnccl.so.2"))


_torch.register_when_imported()
