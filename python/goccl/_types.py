"""Element types by name, for numbers that have none of their own."""

from __future__ import annotations

import enum


class NcclDataType(enum.IntEnum):
    INT8 = CHAR = 0
    UINT8 = 1
    INT32 = INT = 2
    UINT32 = 3
    INT64 = 4
    UINT64 = 5
    FLOAT16 = HALF = 6
    FLOAT32 = FLOAT = 7
    FLOAT64 = DOUBLE = 8
    BFLOAT16 = 9
    FLOAT8E4M3 = 10
    FLOAT8E5M2 = 11

    @property
    def itemsize(self) -> int:
        return (1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1)[self]
