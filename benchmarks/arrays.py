"""Times a NumPy all-reduce through goccl.Communicator and through mpi4py, in turns. Start it with mpirun."""

import statistics
import time
from collections.abc import Callable

import numpy as np
from mpi4py import MPI

import goccl

ROUNDS = 9


def microseconds(all_reduce: Callable[..., None], arguments: tuple[object, ...], calls: int) -> float:
    """The slowest rank's mean."""
    all_reduce(*arguments)
    start = time.perf_counter()
    for _ in range(calls):
        all_reduce(*arguments)
    return float(MPI.COMM_WORLD.allreduce(time.perf_counter() - start, MPI.MAX)) / calls * 1e6


with goccl.Communicator.from_env() as comm:
    if comm.rank == 0:
        print(MPI.Get_library_version().splitlines()[0].strip("\0"))
        print(f"{'bytes':>10} {'goccl µs':>10} {'mpi4py µs':>10} {'speedup':>8}")
    for size in (8, 512, 4 << 10, 64 << 10, 1 << 20, 32 << 20):
        send = np.full(size // 4, comm.rank + 1, np.float32)
        candidates: list[tuple[Callable[..., None], object]] = [
            (comm.allreduce, goccl.SUM),
            (MPI.COMM_WORLD.Allreduce, MPI.SUM),
        ]
        times: list[list[float]] = [[], []]
        for turn in range(2 * ROUNDS):
            (all_reduce, op), recv = candidates[turn % 2], np.zeros_like(send)
            times[turn % 2].append(microseconds(all_reduce, (send, recv, op), min(20_000, (200 << 20) // size)))
            if not (recv == comm.nranks * (comm.nranks + 1) // 2).all():
                raise SystemExit("a result is wrong")
        ours, theirs = map(statistics.median, times)
        if comm.rank == 0:
            print(f"{size:>10} {ours:>10.2f} {theirs:>10.2f} {theirs / ours:>7.2f}x")
