"""Looks for sizes at which doubling the message takes over 2.5 times the time, and fails if there is one.

A change in the machine's speed looks like a cliff too. So the sizes at both ends of one are timed again in several
short runs, and the median of those runs' ratios counts.
Flags that are not listed here go to `goccl bench`, such as --op, --type, --rounds or --mpi.
"""

import argparse
import json
import os
import subprocess
import sys
from itertools import groupby
from math import log2
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from goccl import _paths

LIMIT = 2.5
RERUNS = 5
ELEMENT = 4  # "Just off" a power of two is one float32 to either side.
SMALLEST_CACHE = 32 << 10

Row = dict[str, Any]  # of `goccl bench --json`
Ends = tuple[int, int]  # of a jump, in bytes


class Jump(NamedTuple):
    start: int  # bytes
    end: int
    factors: dict[str, float]  # of time, for goccl and each peer

    @property
    def explained(self) -> bool:
        """Whether the data may have outgrown a cache: a peer's time jumps there too."""
        return self.end > SMALLEST_CACHE and any(self.factors[name] > LIMIT for name in self.factors.keys() - {"goccl"})


def sizes_up_to(largest: int) -> list[int]:
    powers = (1 << shift for shift in range(3, largest.bit_length()))
    return sorted({power + off for power in powers for off in (-ELEMENT, 0, ELEMENT) if power + off >= 8})


def jumps_in(rows: list[Row]) -> dict[Ends, Jump]:
    """Compare each size with those up to about twice as large."""
    times = {row["bytes"]: {result["name"]: result["time_us"] for result in row["results"]} for row in rows}
    return {
        (start, end): Jump(start, end, {name: after[name] / before[name] for name in before if name in after})
        for start, before in times.items()
        for end, after in times.items()
        if start < end <= 2 * start + min(3 * ELEMENT, start // 16)
    }


def report(title: str, rows: list[Row], jumps: list[Jump]) -> int:
    """Print the jumps over the limit, and return how many a cache does not explain."""
    peers = ", ".join(result["name"] for result in rows[-1]["results"][1:]) or "no peer"
    steepest = max((jump.factors["goccl"] for jump in jumps), default=1)
    print(f"{title}, {len(rows)} sizes, beside {peers}: at most {steepest:.2f}x")
    # Three sizes lie at each power of two, so one cliff shows in up to nine jumps. Print the steepest of each verdict.
    by_steepness = sorted(jumps, key=lambda jump: jump.factors["goccl"])
    shown = {(round(log2(jump.start)), jump.explained): jump for jump in by_steepness}
    over = [jump for _, jump in sorted(shown.items()) if jump.factors["goccl"] > LIMIT]
    for jump in over:
        factors = ", ".join(f"{name} {factor:.2f}x" for name, factor in jump.factors.items())
        print(f"  {jump.start:,} to {jump.end:,} B: {factors}: {'a peer jumps too' if jump.explained else 'a cliff'}")
    return sum(not jump.explained for jump in over)


def measure(sizes: list[int], flags: list[str]) -> list[Row]:
    sweep = ["--json", "--size", ",".join(map(str, sizes)), "--rounds", "3", "--time", "20ms", *flags]
    bench = subprocess.run([_paths.built("bin/goccl"), "bench", *sweep], stdout=subprocess.PIPE, check=False)
    if bench.returncode != 0:
        sys.exit(bench.returncode)
    rows: list[Row] = json.loads(bench.stdout)["rows"]
    return rows


def confirm(rows: list[Row], flags: list[str]) -> list[Jump]:
    """Return the sweep's jumps, with those over the limit timed again. The rows have one operation and type.

    Only times of the same run are divided, since a virtual machine can be twice as fast in one run as in the next.
    The new times also replace the sweep's, because a time that was too high can hide a cliff up to the next size.
    """
    case = rows[0]["op"], rows[0]["type"]
    results = {(row["bytes"], result["name"]): result for row in rows for result in row["results"]}
    confirmed: dict[Ends, Jump] = {}
    while suspects := [
        ends for ends, jump in jumps_in(rows).items() if jump.factors["goccl"] > LIMIT and ends not in confirmed
    ]:
        sizes = sorted({size for ends in suspects for size in ends})
        runs = [[row for row in measure(sizes, flags) if (row["op"], row["type"]) == case] for _ in range(RERUNS)]
        for ends in suspects:
            factors = [jumps_in(run)[ends].factors for run in runs]
            confirmed[ends] = Jump(*ends, {name: median(each[name] for each in factors) for name in factors[0]})
        for same_size in zip(*runs, strict=True):
            for same_library in zip(*(row["results"] for row in same_size), strict=True):
                known = results[same_size[0]["bytes"], same_library[0]["name"]]
                known["time_us"] = median(result["time_us"] for result in same_library)
    return list((jumps_in(rows) | confirmed).values())


def count_cores() -> int:
    """Count the physical cores that this process may use."""
    siblings = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    return len({Path(siblings.format(cpu)).read_text() for cpu in os.sched_getaffinity(0)})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--ranks", default="2,3,5,6", help="numbers of ranks (default: 2,3,5,6, if each has a core)")
    parser.add_argument("--largest", type=int, default=1024, metavar="MIB", help="the largest size (default: 1024)")
    arguments, flags = parser.parse_known_args()
    if arguments.largest < 1:
        parser.error("--largest must be at least 1")

    cliffs = 0
    for ranks in arguments.ranks.split(","):  # One at a time, so that results come as they are ready.
        if int(ranks) > count_cores():
            print(f"{ranks} ranks are left out: on {count_cores()} cores, their times would be the scheduler's")
            continue
        chosen = ["--ranks", ranks, *flags]
        sweep = measure(sizes_up_to(arguments.largest << 20), chosen)
        for (op, kind), group in groupby(sweep, lambda row: (row["op"], row["type"])):
            rows = list(group)
            cliffs += report(f"{op} of {kind} on {ranks} ranks", rows, confirm(rows, chosen))
            sys.stdout.flush()
    sys.exit(f"cliffs: {cliffs}" if cliffs else 0)


if __name__ == "__main__":
    main()
