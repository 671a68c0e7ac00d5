"""goccl.h, through ctypes."""

from __future__ import annotations

import ctypes
import functools
import re
from ctypes import c_char_p, c_double, c_int, c_int64, c_size_t, c_uint64, c_void_p
from typing import Any

from goccl import _paths

ALL_REDUCE, BROADCAST, REDUCE, ALL_GATHER, REDUCE_SCATTER, ALL_TO_ALL, GATHER, SCATTER, BARRIER = range(1, 10)
SEND, RECV = range(10, 12)
PUT_SIGNAL, SIGNAL, WAIT_SIGNAL = range(13, 16)
PRE_MUL_SUM = 8
INVALID_ARGUMENT = 4
TYPES = (
    *("int8", "uint8", "int32", "uint32", "int64", "uint64", "float16", "float32", "float64", "bfloat16"),
    *("float8_e4m3fn", "float8_e5m2", "int16", "uint16", "bool", "complex64", "complex128"),
)


class Error(RuntimeError):
    """A communicator has failed, cannot be made, or is in no state for the call.

    A bad argument is a ValueError or a TypeError instead.
    """

    __module__ = "goccl"


class Interrupt(ctypes.Structure):
    _fields_ = (("requested", c_void_p), ("arg", c_void_p))


class Config(ctypes.Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("name", c_char_p),
        ("timeout", c_double),
        ("interrupt", Interrupt),
        ("init_timeout", c_double),
        ("min_channels", c_int),
        ("max_channels", c_int),
    )


class Buffer(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("count", c_int64), ("blocks", c_void_p), ("type", c_int), ("memory", c_int))


class Call(ctypes.Structure):
    _fields_ = (
        *(("struct_size", c_size_t), ("comm", c_uint64)),
        *(("kind", c_int), ("op", c_int), ("root", c_int), ("tag", c_int)),
        *(("send", Buffer), ("recv", Buffer), ("scale", Buffer)),
        *(("stream", c_void_p), ("timeout", c_double), ("interrupt", Interrupt)),
        *(("window", c_uint64), ("offset", c_int64), ("signals", c_int64)),
        *(("views", c_void_p), ("view_count", c_int64)),
        *(("bits", c_int64), ("feedback", Buffer)),
    )


@functools.cache
def library() -> ctypes.CDLL:
    """Load libgoccl.so. Its functions release the GIL."""
    loaded = ctypes.CDLL(str(_paths.built(_paths.LIBRARY)))
    loaded.gocclLastError.restype = c_char_p
    return loaded


@functools.cache
def glue() -> ctypes.PyDLL:
    """Load the library that is built from python/glue. Its functions are called with the GIL held."""
    loaded = ctypes.PyDLL(str(_paths.built("lib/libgoccl-python.so")))
    loaded.gocclPythonRun.restype = ctypes.py_object
    return loaded


@functools.cache
def interrupt() -> Interrupt:
    """Return the gocclInterrupt that runs Python's signal handlers while a call waits."""
    return Interrupt(ctypes.cast(glue().gocclPythonInterrupted, c_void_p))


def element_size(element: int) -> int:
    bits = re.search(r"\d+", TYPES[element])
    return int(bits[0]) // 8 if bits else 1


def last_error() -> str:
    return str(library().gocclLastError().decode(errors="replace"))


def check(result: int) -> None:
    """Raise what a signal handler raised during the last call or, failing that, the call's own error."""
    glue().gocclPythonReraise()
    if result:
        raise (ValueError if result == INVALID_ARGUMENT else Error)(last_error())


def as_int(name: str, value: Any, bits: int = 32) -> int:
    """Return the value if it is an integer that fits in `bits` bits. ctypes would truncate it silently."""
    number: int = value.__index__() if hasattr(value, "__index__") else 1 << bits
    if not -(1 << bits - 1) <= number < 1 << bits - 1:
        raise ValueError(f"goccl: {name} must be an integer of {bits} bits, not {value!r}")
    return number
