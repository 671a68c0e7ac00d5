"""What a communicator registers."""

from __future__ import annotations

import ctypes
import dataclasses
import enum
from typing import Any

from goccl import _capi
from goccl._arrays import memory_of


class WindowFlag(enum.IntFlag):
    """Hints, which change nothing here."""

    DEFAULT, COLL_SYMMETRIC, STRICT_ORDERING = range(3)


@dataclasses.dataclass(frozen=True)
class WaitSignalDesc:
    """How many signals to take from a rank."""

    peer: int
    op_count: int = 1
    signal_index: int = 0
    context: int = 0


class Registration:
    """Keeps an array's memory where it is, until it is closed."""

    def __init__(self, buffer: Any, siblings: set[Registration]) -> None:
        self._memory = memory_of("buffer", buffer, 0)
        self.size = self._memory.elements * _capi.element_size(self._memory.type)  # In bytes.
        self._siblings = siblings

    @property
    def is_valid(self) -> bool:
        return self in self._siblings

    def close(self) -> None:
        self._siblings.discard(self)
        self._memory = self._memory._replace(owner=None)


class Window(Registration):
    """An array on every rank, into which any rank can put."""

    def __init__(self, buffer: Any, siblings: set[Registration], comm: ctypes.c_uint64) -> None:
        super().__init__(buffer, siblings)
        memory, handle = self._memory, ctypes.c_uint64()
        if memory.read_only:
            raise ValueError("goccl: buffer is read-only")
        described = _capi.Buffer(memory.address, memory.elements, None, memory.type, memory.cuda)
        result = _capi.library().gocclWindowRegister(
            ctypes.byref(handle), comm, ctypes.byref(described), _capi.interrupt()
        )
        self.handle, self.user_ptr = handle.value, memory.address
        if handle:  # Also if Ctrl-C came just too late to stop it.
            siblings.add(self)
        _capi.check(result)

    def close(self) -> None:
        """Wait for no other rank. A put that arrives later fails the communicator."""
        if self.is_valid:
            _capi.library().gocclWindowDeregister(ctypes.c_uint64(self.handle))  # A destroyed communicator has done it.
        super().close()
