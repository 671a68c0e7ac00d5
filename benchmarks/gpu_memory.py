"""The GPU memory that a library with NCCL's ABI adds to each of two processes that share a GPU.

Usage: gpu_memory.py LIBRARY...

It reads what is in use on the whole GPU, so nothing else may run there.
"""

import ctypes
import multiprocessing
import os
import sys
from ctypes import byref, c_size_t, c_void_p
from multiprocessing.connection import Connection

RANKS, BYTES, FLOAT32, SUM = 2, 256 << 20, 7, 0


class UniqueId(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_ubyte * 128),)


def call(library: ctypes.CDLL, name: str, *arguments: object) -> None:
    status = getattr(library, name)(*arguments)
    if status:
        sys.exit(f"{name} returned {status}")


def rank_main(rank: int, path: str, other: Connection) -> None:
    cuda, nccl = ctypes.CDLL("libcuda.so.1"), ctypes.CDLL(path)
    context, data, comm, unique_id = c_void_p(), c_void_p(), c_void_p(), UniqueId()

    def swap(message: bytes = b"") -> bytes:
        other.send_bytes(message)
        return other.recv_bytes()

    def used() -> int:
        free, total = c_size_t(), c_size_t()
        call(cuda, "cuCtxSynchronize")
        swap()
        call(cuda, "cuMemGetInfo_v2", byref(free), byref(total))
        swap()
        return total.value - free.value

    call(cuda, "cuInit", 0)
    call(cuda, "cuDevicePrimaryCtxRetain", byref(context), 0)
    call(cuda, "cuCtxSetCurrent", context)
    call(cuda, "cuMemAlloc_v2", byref(data), c_size_t(BYTES))
    before = used()
    if rank == 0:
        call(nccl, "ncclGetUniqueId", byref(unique_id))
    theirs = UniqueId.from_buffer_copy(swap(bytes(unique_id)))
    call(nccl, "ncclCommInitRank", byref(comm), RANKS, theirs if rank else unique_id, rank)
    for size in (4 << 10, 1 << 20, BYTES):
        call(nccl, "ncclAllReduce", data, data, c_size_t(size // 4), FLOAT32, SUM, comm, None)
    added = (used() - before) / RANKS
    if rank == 0:
        print(f"{added / 2**20:7.1f} MiB a process  {path}", flush=True)
    call(nccl, "ncclCommDestroy", comm)


if __name__ == "__main__":
    os.environ.update(NCCL_MULTI_RANK_GPU_ENABLE="1", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    spawn = multiprocessing.get_context("spawn")
    for path in sys.argv[1:] or sys.exit(__doc__):
        ranks = [spawn.Process(target=rank_main, args=(rank, path, end)) for rank, end in enumerate(spawn.Pipe())]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join()
        if any(process.exitcode for process in ranks):
            sys.exit(1)
