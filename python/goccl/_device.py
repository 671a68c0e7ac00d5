"""Teams, and the communicators of kernels that include goccl_device.h."""

from __future__ import annotations

import ctypes
import dataclasses

from goccl import _capi
from goccl._capi import as_int, check, library
from goccl._resources import Resource

_LAYOUT, _DEVICE_COMM_BYTES = 1, 112  # GOCCL_DEVICE_LAYOUT and sizeof(gocclDeviceComm).


@dataclasses.dataclass(frozen=True)
class NCCLTeam:
    """Ranks that lie `stride` apart, and this one's place among them."""

    n_ranks: int
    rank: int
    stride: int


@dataclasses.dataclass(kw_only=True)
class NCCLDevCommRequirements:
    """What a device communicator's kernels use. Every barrier serves both the team and the network."""

    lsa_multimem: bool | None = None
    barrier_count: int | None = None
    lsa_barrier_count: int | None = None
    lsa_ll_a2a_block_count: int | None = None
    lsa_ll_a2a_slot_count: int | None = None  # For one member, of 8 bytes each.
    gin_context_count: int | None = None
    gin_signal_count: int | None = None
    gin_counter_count: int | None = None


class DevComm(Resource):
    """A device communicator. `bytes()` of it is the gocclDeviceComm to pass to a kernel, and `ptr` is its address."""

    def __init__(self, comm: ctypes.c_uint64, needs: NCCLDevCommRequirements, open_resources: set[Resource]) -> None:
        super().__init__(open_resources)
        if needs.lsa_multimem:
            raise ValueError("goccl: lsa_multimem is set, but goccl has no multimem")
        counts = {name: as_int(name, value or 0) for name, value in dataclasses.asdict(needs).items()}
        negative = [name for name, count in counts.items() if count < 0]
        if negative:
            raise ValueError(f"goccl: {negative[0]} is negative")
        barriers = max(counts["barrier_count"], counts["lsa_barrier_count"])
        requirements = (ctypes.c_int * 7)(_LAYOUT, barriers, *list(counts.values())[3:])
        self._comm, self._argument = comm, (ctypes.c_uint64 * (_DEVICE_COMM_BYTES // 8))()
        self.ptr = ctypes.addressof(self._argument)
        check(library().gocclDeviceCommCreate(self._argument, comm, requirements, _capi.interrupt()))
        open_resources.add(self)

    def __bytes__(self) -> bytes:
        if not self.is_valid:
            raise ValueError("goccl: this device communicator has been closed")
        return bytes(self._argument)

    def close(self) -> None:
        """Destroy it. This rank's kernels that use it must have finished."""
        if self.is_valid:
            library().gocclDeviceCommDestroy(self._argument, self._comm)
        super().close()
