"""goccl.h's gocclWorker, through ctypes."""

from __future__ import annotations

import ctypes
import enum
from ctypes import POINTER, byref, c_char_p, c_double, c_int, c_int64, c_size_t, c_uint64
from typing import NamedTuple

from goccl import _capi
from goccl._capi import as_int, check, library
from goccl._communicator import Communicator


class Action(enum.IntEnum):
    RESTORE, COPY, LOAD, COMPUTE, APPLY, LEAVE = range(1, 7)


class _Config(ctypes.Structure):
    _fields_ = (
        *(("struct_size", c_size_t), ("url", c_char_p), ("terms", c_char_p)),
        *(("shards", c_int64), ("step", c_int64), ("save_every", c_double), ("ranks", c_uint64)),
    )


class _Task(ctypes.Structure):
    _fields_ = (
        *(("action", c_int), ("first", c_int), ("keep", c_int), ("save", c_int)),
        *(("step", c_int64), ("id", c_uint64), ("comm", c_uint64), ("workers", POINTER(c_int)), ("count", c_int)),
    )


class Outcome(ctypes.Structure):
    _fields_ = (
        *(("failed", c_int), ("discarded", c_int)),
        *(("busy", c_double), ("fingerprint", c_uint64), ("step", c_int64)),
    )


class Task(NamedTuple):
    action: Action
    step: int
    id: int
    comm: Communicator
    workers: list[int]
    first: bool
    keep: bool
    save: bool


class Worker:
    """Its methods are goccl.h's functions."""

    def __init__(
        self, url: str, terms: str, shards: int, step: int, save_every: float, ranks: Communicator | None
    ) -> None:
        config = _Config(ctypes.sizeof(_Config), url.encode(), terms.encode(errors="backslashreplace"))
        config.shards, config.step, config.save_every = as_int("shards", shards), step, save_every
        config.ranks = ranks._handle if ranks else 0
        self._handle, self._comm = c_uint64(), Communicator()
        check(library().gocclWorkerCreate(byref(self._handle), byref(config)))

    def next(self, last: Outcome) -> Task:
        t = _Task()
        check(library().gocclWorkerNext(self._handle, byref(last), byref(t), _capi.interrupt()))
        if t.comm != self._comm._handle:
            self._comm = Communicator._of_handle(t.comm)
        flags = (bool(t.first), bool(t.keep), bool(t.save))
        return Task(Action(t.action), t.step, t.id, self._comm, t.workers[: t.count], *flags)

    def leave(self) -> None:
        library().gocclWorkerLeave(self._handle)  # It fails only if the worker has left already.

    def holds_lease(self, worker_id: int) -> bool:
        holds = c_int()
        library().gocclWorkerHoldsLease(self._handle, c_uint64(worker_id), byref(holds))  # The same.
        return bool(holds)

    def destroy(self) -> None:
        library().gocclWorkerDestroy(self._handle)
