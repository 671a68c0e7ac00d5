"""The unique ids by which ranks find each other."""

from __future__ import annotations

import ctypes
import dataclasses
from typing import TYPE_CHECKING, Any

from goccl._capi import check, library

if TYPE_CHECKING:
    from collections.abc import Sequence

_ID_BYTES = 128


@dataclasses.dataclass(frozen=True)
class UniqueId:
    """Names a communicator that is about to form. It can be pickled.

    It holds a secret: whoever has it can join. If it was made with GOCCL_TOKEN set, joining takes that token too.
    """

    __module__ = "goccl"

    as_bytes: bytes = dataclasses.field(repr=False)

    def __post_init__(self) -> None:
        if not isinstance(self.as_bytes, bytes) or len(self.as_bytes) != _ID_BYTES:
            raise ValueError(f"goccl: a unique id is {_ID_BYTES} bytes")

    @staticmethod
    def from_bytes(data: bytes | bytearray | memoryview) -> UniqueId:
        return UniqueId(bytes(memoryview(data)))

    def __bytes__(self) -> bytes:
        return self.as_bytes


def get_unique_id(empty: bool = False) -> UniqueId:
    """Make the id of a new communicator. This process must live until its ranks have joined.

    An empty one only holds the place of an id that will be received.
    """
    made = ctypes.create_string_buffer(_ID_BYTES)
    if not empty:
        check(library().gocclGetUniqueId(made))
    return UniqueId(made.raw)


def local_unique_id() -> UniqueId:
    """Make an id whose rendezvous is in this process, whatever NCCL_COMM_ID says."""
    made = ctypes.create_string_buffer(_ID_BYTES)
    check(library().gocclGetUniqueIdAt(made, None, None))
    return UniqueId(made.raw)


def id_bytes(unique_id: UniqueId | bytes | Sequence[UniqueId]) -> bytes:
    given: Any = unique_id
    if isinstance(given, list | tuple):
        if not given:
            raise ValueError("goccl: the list of unique ids is empty")
        given = given[0]
    return (given if isinstance(given, UniqueId) else UniqueId.from_bytes(given)).as_bytes
