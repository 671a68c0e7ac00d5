"""Times a 4 KiB all-reduce through torch on two CPU ranks, beside a backend that does nothing."""

import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
from torch.testing._internal.distributed import fake_pg  # noqa: F401  It registers the backend "fake".

from ranks import Times, on_ranks, prepare

CALLS, ROUNDS = 2000, 31


def time_calls(join: Callable[[str], None], _barrier: object) -> Times:
    join("goccl")
    # goccl's calls skip torch's flight recorder, so the other backend's should too.
    getattr(dist.distributed_c10d, "_FR_SELF_RECORDING_BACKENDS", set[str]()).add("fake")
    tensor = torch.zeros(1024)
    calls = {
        "goccl": partial(dist.all_reduce, tensor, group=dist.group.WORLD),
        "a backend that does nothing": partial(dist.all_reduce, tensor, group=dist.new_group(backend="fake")),
    }
    times: Times = {name: [] for name in calls}
    for _ in range(ROUNDS):
        for name, call in calls.items():
            dist.barrier()
            start = time.perf_counter()
            for _ in range(CALLS):
                call()
            times[name].append(1e6 * (time.perf_counter() - start) / CALLS)
    return times


def main() -> None:
    print(prepare(cuda=False))
    for name, times in on_ranks(2, time_calls).items():
        print(f"{name}: {statistics.median(times):.1f} µs")


if __name__ == "__main__":
    main()
