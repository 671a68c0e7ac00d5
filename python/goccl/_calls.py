"""Turns arrays into calls, and runs them alone or in groups."""

from __future__ import annotations

import contextlib
import ctypes
import enum
import threading
from array import array as plain_array
from typing import TYPE_CHECKING, Any

from goccl import _capi
from goccl._arrays import Memory, memory_of
from goccl._types import NcclDataType

if TYPE_CHECKING:
    from collections.abc import Iterator


class RedOp(enum.IntEnum):
    """A reduction operator."""

    SUM, PROD, MAX, MIN, AVG = range(5)


class PreMulSum:
    """An operator that scales this rank's input before the sum."""

    def __init__(self, scalar: Any, datatype: NcclDataType | None) -> None:
        self._type = None if datatype is None else NcclDataType(datatype)
        if isinstance(scalar, int) and self._type in (NcclDataType.INT64, NcclDataType.UINT64):
            scalar = plain_array("q" if self._type == NcclDataType.INT64 else "Q", [scalar])
        if isinstance(scalar, int) and float(scalar) != scalar:
            raise ValueError(f"goccl: {scalar} needs more than 53 bits; give its datatype, or an array of one integer")
        memory = memory_of("the scalar", plain_array("d", [scalar]) if isinstance(scalar, int | float) else scalar, 0)
        if memory.elements != 1:
            raise ValueError(f"goccl: the scalar has {memory.elements} elements")
        if not memory.cuda:  # One in CUDA memory is read when each call runs.
            copy = ctypes.create_string_buffer(ctypes.string_at(memory.address, _capi.element_size(memory.type)))
            memory = memory._replace(address=ctypes.addressof(copy), owner=copy)
        self._scale = memory

    def close(self) -> None:
        """Do nothing: it holds no resource."""


class _ThreadState(threading.local):
    group: list[tuple[_capi.Call, list[Memory]]] | None = None
    depth = 0


thread = _ThreadState()


def _enter_group() -> list[tuple[_capi.Call, list[Memory]]]:
    if thread.group is None:
        thread.group = []
    thread.depth += 1
    return thread.group


def group_start() -> None:
    """Start collecting this thread's calls, as `group` does, until `group_end`."""
    _enter_group()


def _leave_group() -> list[tuple[_capi.Call, list[Memory]]]:
    if thread.group is None:
        raise _capi.Error("goccl: this thread has no open group")
    thread.depth -= 1
    if thread.depth:
        return []
    calls, thread.group = thread.group, None
    return calls


def group_end() -> None:
    """End the group that `group_start` began. If it is the outermost, run its calls."""
    calls = _leave_group()
    _run([call for call, _ in calls])


@contextlib.contextmanager
def group() -> Iterator[None]:
    """Collect this thread's calls, and run them together at the end of the outermost block.

    An exception drops the calls of the blocks that it leaves.
    """
    calls = _enter_group()
    outer = len(calls)
    try:
        yield
    except BaseException:
        del calls[outer:]
        _leave_group()
        raise
    group_end()


def _run(calls: list[_capi.Call]) -> None:
    _capi.check(_capi.library().gocclRun((_capi.Call * len(calls))(*calls), ctypes.c_size_t(len(calls))))


def _stream_handle(stream: Any) -> int:
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream or 0))  # torch's name, then CuPy's.
    if not isinstance(handle, int):
        raise TypeError(f"goccl: stream is a {type(stream).__name__}, not a CUDA stream or its handle")
    return handle


def submit(
    comm: int, size: int, kind: int, arrays: tuple[Any, Any, Any], op: Any, root: int, stream: Any, bits: int
) -> None:
    """Check a call's arguments, and run it or add it to the open group.

    `arrays` has sendbuf, recvbuf and feedback, with None for one that this rank does not use. As in nccl4py,
    recvbuf may be longer than the call needs.
    """
    call = _capi.Call(
        comm=comm, kind=kind, root=_capi.as_int("the root or peer", root), bits=_capi.as_int("bits", bits)
    )
    handle = _stream_handle(stream)
    call.stream = handle
    send, recv, feedback = (
        None if a is None else memory_of(name, a, handle)
        for name, a in zip(("sendbuf", "recvbuf", "feedback"), arrays, strict=True)
    )
    for name, written in (("recvbuf", recv), ("feedback", feedback)):
        if written and written.read_only:
            raise ValueError(f"goccl: {name} is read-only")
    if send and recv and kind not in (_capi.BROADCAST, _capi.SCATTER):
        needed = send.elements * (size if kind in (_capi.ALL_GATHER, _capi.GATHER) else 1)
        needed //= size if kind == _capi.REDUCE_SCATTER else 1
        if recv.elements < needed:
            raise ValueError(f"goccl: recvbuf has {recv.elements} elements, and this call needs {needed}")
        recv = recv._replace(elements=needed)
    scale = op._scale if isinstance(op, PreMulSum) else None
    if not scale and type(op) not in (RedOp, int):  # Other libraries number theirs differently.
        raise TypeError(f"goccl: op is {op!r}, not one of goccl's, such as goccl.SUM")
    if scale and send and op._type not in (None, send.type):
        raise ValueError(f"goccl: op was made for {op._type.name}, and sendbuf has {_capi.TYPES[send.type]}")
    call.op = _capi.PRE_MUL_SUM if scale else RedOp(op)
    for field, memory in (("send", send), ("recv", recv), ("scale", scale), ("feedback", feedback)):
        if memory:
            setattr(call, field, memory.buffer())
    _run_or_collect(call, [memory for memory in (send, recv, scale, feedback) if memory])


def submit_one_sided(call: _capi.Call, array: Any, stream: Any) -> None:
    """Run a put, signal or wait, or add it to the open group. A put's offset is given in elements of `array`."""
    handle = _stream_handle(stream)
    call.stream = handle
    if call.kind != _capi.PUT_SIGNAL:
        call.send.memory = stream is not None
        _run_or_collect(call, [])
        return
    memory = memory_of("local_buffer", array, handle)
    call.send = memory.buffer()
    call.offset *= _capi.element_size(memory.type)
    _run_or_collect(call, [memory])


def _run_or_collect(call: _capi.Call, memories: list[Memory]) -> None:
    call.struct_size, call.interrupt = ctypes.sizeof(call), _capi.interrupt()
    if thread.group is None:
        _run([call])
    else:
        thread.group.append((call, memories))
