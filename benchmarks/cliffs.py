"""Looks for sizes at which doubling the message takes over 2.5 times the time, and fails if there is one.

A busy moment looks like a cliff too. So the sizes at both ends of one are timed again, and keep their best times.
Flags that are not listed here go to `goccl bench`, such as --op, --type, --rounds or --mpi.
"""

import argparse
import json
import os
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

from goccl import _paths

LIMIT = 2.5
RETRIES = 3
ELEMENT = 4  # "Just off" a power of two is one float32 to either side.
SMALLEST_CACHE = 32 << 10

Row = dict[str, Any]  # of `goccl bench --json`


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


def worst_jumps(rows: list[Row]) -> Iterator[Jump]:
    """For each size, the greatest growth of goccl's time at a size up to about twice as large."""
    times = {row["bytes"]: {result["name"]: result["time_us"] for result in row["results"]} for row in rows}
    for start, before in times.items():
        jumps = [
            Jump(start, end, {name: after[name] / before[name] for name in before if name in after})
            for end, after in times.items()
            if start < end <= 2 * start + min(3 * ELEMENT, start // 16)
        ]
        if jumps:
            yield max(jumps, key=lambda jump: jump.factors["goccl"])


def report(title: str, rows: list[Row]) -> int:
    """Print the jumps over the limit, and return how many a cache does not explain."""
    jumps = list(worst_jumps(rows))
    peers = ", ".join(result["name"] for result in rows[-1]["results"][1:]) or "no peer"
    steepest = max((jump.factors["goccl"] for jump in jumps), default=1)
    print(f"{title}, {len(rows)} sizes, beside {peers}: at most {steepest:.2f}x")
    over = [jump for jump in jumps if jump.factors["goccl"] > LIMIT]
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


def confirm(rows: list[Row], flags: list[str]) -> None:
    """Lower the times at the ends of each cliff to the best of further runs. The rows have one operation and type.

    A lower time can make a new cliff up to the next size, so each cliff counts its own retries.
    """
    results = {(row["bytes"], result["name"]): result for row in rows for result in row["results"]}
    retries: Counter[tuple[int, int]] = Counter()
    while cliffs := [
        (jump.start, jump.end)
        for jump in worst_jumps(rows)
        if jump.factors["goccl"] > LIMIT and not jump.explained and retries[jump.start, jump.end] < RETRIES
    ]:
        retries.update(cliffs)
        for row in measure(sorted({size for ends in cliffs for size in ends}), flags):
            for result in row["results"] if (row["op"], row["type"]) == (rows[0]["op"], rows[0]["type"]) else []:
                known = results[row["bytes"], result["name"]]
                known["time_us"] = min(known["time_us"], result["time_us"])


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
            confirm(rows, chosen)
            cliffs += report(f"{op} of {kind} on {ranks} ranks", rows)
            sys.stdout.flush()
    sys.exit(f"cliffs: {cliffs}" if cliffs else 0)


if __name__ == "__main__":
    main()
