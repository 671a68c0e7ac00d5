"""Registered buffers and windows, which belong to a communicator."""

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


class Resource:
    """Something that a communicator owns. It is valid while it is in the communicator's set of open resources."""

    def __init__(self, open_resources: set[Resource]) -> None:
        self._open_resources = open_resources

    @property
    def is_valid(self) -> bool:
        return self in self._open_resources

    def close(self) -> None:
        self._open_resources.discard(self)


class Registration(Resource):
    """Keeps an array's memory where it is."""

    def __init__(self, buffer: Any, open_resources: set[Resource]) -> None:
        super().__init__(open_resources)
        self._memory = memory_of("buffer", buffer, 0)
        self.size = self._memory.elements * _capi.element_size(self._memory.type)  # In bytes.

    def close(self) -> None:
        super().close()
        self._memory = self._memory._replace(owner=None)


class RegisteredBuffer(Registration):
    """An array that other processes may keep mapped between calls."""

    def __init__(self, buffer: Any, open_resources: set[Resource], comm: ctypes.c_uint64) -> None:
        super().__init__(buffer, open_resources)
        self._comm, self._handle = comm, ctypes.c_uint64()
        address, size = ctypes.c_void_p(self._memory.address), ctypes.c_size_t(self.size)
        _capi.check(_capi.library().gocclCommRegister(comm, address, size, ctypes.byref(self._handle)))
        open_resources.add(self)

    def close(self) -> None:
        if self.is_valid:
            _capi.library().gocclCommDeregister(self._comm, self._handle)  # A destroyed communicator has done it.
        super().close()


class Window(Registration):
    """An array on every rank, into which any rank can put. `bytes()` of one on a GPU is a gocclDeviceWindow."""

    def __init__(
        self, buffer: Any, open_resources: set[Resource], comm: ctypes.c_uint64, team: range, nranks: int
    ) -> None:
        super().__init__(buffer, open_resources)
        memory, handle = self._memory, ctypes.c_uint64()
        if memory.read_only:
            raise ValueError("goccl: buffer is read-only")
        result = _capi.library().gocclWindowRegister(
            ctypes.byref(handle), comm, ctypes.byref(memory.buffer()), _capi.interrupt()
        )
        self.handle, self.user_ptr = handle.value, memory.address
        self._team, self._nranks = team, nranks
        if handle:  # The window exists even if Ctrl-C came too late to stop the call, and check then raises.
            open_resources.add(self)
        _capi.check(result)

    def get_lsa_device_pointer(self, lsa_rank: int, offset: int = 0) -> int:
        """Return the address here of a byte in a team member's part of a symmetric window."""
        address, member = ctypes.c_void_p(), _capi.as_int("lsa_rank", lsa_rank)
        place = ctypes.c_size_t(_capi.as_int("offset", offset, bits=58))
        _capi.check(
            _capi.library().gocclWindowPointer(ctypes.c_uint64(self.handle), member, place, ctypes.byref(address))
        )
        return address.value or 0

    def get_peer_device_pointer(self, peer: int, offset: int = 0) -> int | None:
        """Like `get_lsa_device_pointer`, but for a rank of the communicator. It is None for a rank of another team."""
        if peer not in range(self._nranks):
            raise ValueError(f"goccl: peer {peer!r} is not a rank from 0 to {self._nranks - 1}")
        return self.get_lsa_device_pointer(peer - self._team.start, offset) if peer in self._team else None

    def __bytes__(self) -> bytes:
        argument = (ctypes.c_uint64 * 5)()
        _capi.check(_capi.library().gocclWindowOnDevice(ctypes.c_uint64(self.handle), argument))
        return bytes(argument)

    def close(self) -> None:
        """Deregister the window, without waiting for other ranks. A put that arrives later fails the communicator."""
        if self.is_valid:
            _capi.library().gocclWindowDeregister(ctypes.c_uint64(self.handle))  # A destroyed communicator has done it.
        super().close()
