"""Memory for symmetric windows."""

from __future__ import annotations

import ctypes
from typing import Any

from goccl._capi import as_int, check, library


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
