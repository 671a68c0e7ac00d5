"""Memory that other ranks can reach: on a GPU for symmetric windows, and on the host for faster calls."""

from __future__ import annotations

import ctypes
import math
import sys
import weakref
from typing import TYPE_CHECKING, Any

from goccl._capi import as_int, check, library

if TYPE_CHECKING:
    from collections.abc import Sequence


class Allocation:
    """Bytes on a GPU, which `torch.as_tensor` and `cupy.asarray` take without a copy. Only `mem_free` frees them."""

    def __init__(self, size: int) -> None:
        address = ctypes.c_void_p()
        check(library().gocclMemAlloc(ctypes.byref(address), ctypes.c_size_t(max(as_int("size", size, bits=58), 0))))
        self.handle, self.size = address.value or 0, size

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if not self.handle:
            raise ValueError("goccl: this memory has been freed")
        return {"version": 3, "shape": (self.size,), "typestr": "|u1", "data": (self.handle, False), "strides": None}


def mem_alloc(size: int) -> Allocation:
    """Allocate bytes on the current GPU. A window of them is symmetric."""
    return Allocation(size)


def mem_free(buf: Allocation) -> None:
    """Wait for the process's work on that GPU, and free them."""
    address, buf.handle = buf.handle, 0
    check(library().gocclMemFree(ctypes.c_void_p(address)))


def shared_empty(shape: int | Sequence[int], dtype: Any) -> Any:
    """Return an uninitialised array in host memory that the ranks of this host read and write directly.

    It is a tensor if `dtype` is torch's, and otherwise a NumPy array. It is freed with its last view.
    """
    lengths: Any = shape if hasattr(shape, "__len__") else [shape]
    lengths = [as_int("a length", length, bits=58) for length in lengths]
    if min(lengths, default=0) < 0:
        raise ValueError(f"goccl: the shape {shape} has a negative length")
    count = math.prod(lengths)
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(dtype, torch.dtype):
        return torch.frombuffer(_host_bytes(max(count, 1) * dtype.itemsize), dtype=dtype)[:count].view(lengths)
    import numpy as np

    dtype = np.dtype(dtype)
    return np.frombuffer(_host_bytes(max(count, 1) * dtype.itemsize), dtype, count).reshape(lengths)


def _host_bytes(size: int) -> Any:
    address = ctypes.c_void_p()
    check(library().gocclHostAlloc(ctypes.byref(address), ctypes.c_size_t(as_int("the size", size, bits=58))))
    buffer = (ctypes.c_uint8 * size).from_address(address.value or 0)
    # At exit, a call or another handler may still use the memory.
    weakref.finalize(buffer, library().gocclHostFree, address).atexit = False
    return buffer
