"""Turns arrays into calls, and runs them alone or in groups."""

from __future__ import annotations

import contextlib
import ctypes
import enum
import re
import threading
from array import array as plain_array
from typing import TYPE_CHECKING, Any

from goccl import _capi
from goccl._arrays import Memory, memory_of

if TYPE_CHECKING:
    from collections.abc import Iterator


class RedOp(enum.IntEnum):
    """A reduction operator."""

    SUM, PROD, MAX, MIN, AVG = range(5)


class PreMulSum:
    """An operator that scales this rank's input before the sum."""

    def __init__(self, scalar: Any) -> None:
        if isinstance(scalar, int) and float(scalar) != scalar:
            raise ValueError(f"goccl: {scalar} needs more than 53 bits; pass it as an array of one integer")
        memory = memory_of("the scalar", plain_array("d", [scalar]) if isinstance(scalar, int | float) else scalar, 0)
        if memory.elements != 1:
            raise ValueError(f"goccl: the scalar has {memory.elements} elements")
        if not memory.cuda:  # One in CUDA memory is read when each call runs.
            bits = re.search(r"\d+", _capi.TYPES[memory.type])
            copy = ctypes.create_string_buffer(ctypes.string_at(memory.address, int(bits[0]) // 8 if bits else 1))
            memory = memory._replace(address=ctypes.addressof(copy), owner=copy)
        self._scale = memory

    def close(self) -> None:
        """Do nothing: it holds no resource."""


class _Thread(threading.local):
    group: list[tuple[_capi.Call, list[Memory]]] | None = None


thread = _Thread()


@contextlib.contextmanager
def group() -> Iterator[None]:
    """Collect this thread's calls, and run them together at the end of the outermost block. An exception drops them."""
    if thread.group is not None:
        yield
        return
    calls: list[tuple[_capi.Call, list[Memory]]] = []
    thread.group = calls
    try:
        yield
    finally:
        thread.group = None
    _run([call for call, _ in calls])


def _run(calls: list[_capi.Call]) -> None:
    _capi.check(_capi.library().gocclRun((_capi.Call * len(calls))(*calls), ctypes.c_size_t(len(calls))))


def _stream_handle(stream: Any) -> int:
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream or 0))  # torch's; CuPy's
    if not isinstance(handle, int):
        raise TypeError(f"goccl: stream is a {type(stream).__name__}, not a CUDA stream or its handle")
    return handle


def submit(comm: int, size: int, kind: int, arrays: tuple[Any, Any], op: Any, root: int, stream: Any) -> None:
    """An array that this rank does not use is None. As in nccl4py, recvbuf may be longer than it need be."""
    call = _capi.Call(ctypes.sizeof(_capi.Call), comm, kind, root=_capi.as_int("the root or peer", root))
    call.interrupt, call.stream = _capi.interrupt(), (handle := _stream_handle(stream))
    send, recv = (
        None if a is None else memory_of(name, a, handle)
        for name, a in zip(("sendbuf", "recvbuf"), arrays, strict=True)
    )
    if recv and recv.read_only:
        raise ValueError("goccl: recvbuf is read-only")
    if send and recv and kind not in (_capi.BROADCAST, _capi.SCATTER):
        needed = send.elements * (size if kind in (_capi.ALL_GATHER, _capi.GATHER) else 1)
        needed //= size if kind == _capi.REDUCE_SCATTER else 1
        if recv.elements < needed:
            raise ValueError(f"goccl: recvbuf has {recv.elements} elements, and this call needs {needed}")
        recv = recv._replace(elements=needed)
    scale = op._scale if isinstance(op, PreMulSum) else None
    if not scale and type(op) not in (RedOp, int):  # Other libraries number theirs differently.
        raise TypeError(f"goccl: op is {op!r}, not one of goccl's, such as goccl.SUM")
    call.op = _capi.PRE_MUL_SUM if scale else RedOp(op)
    for field, memory in (("send", send), ("recv", recv), ("scale", scale)):
        if memory:
            setattr(call, field, _capi.Buffer(memory.address, memory.elements, None, memory.type, memory.cuda))
    if thread.group is None:
        _run([call])
    else:
        thread.group.append((call, [memory for memory in (send, recv, scale) if memory]))
