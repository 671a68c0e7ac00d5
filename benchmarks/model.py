"""Checks the cost model on shaped links, with an all-reduce of float32.

It compares the schedule that goccl chooses with every other that keeps the same order of reduction, and the model's
predictions with the measured times.
"""

import argparse
import json
import subprocess
from typing import Any

from goccl import _paths

LINK = "1Gbit/s"
ROUNDS = {"8": 21, "4KiB": 21, "32MiB": 1}  # Short calls scatter, and long ones do not.


def goccl(*arguments: object) -> Any:
    command = [str(_paths.built("bin/goccl")), *map(str, arguments), "--json"]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def setting(algorithm: str) -> str:
    *form, name = algorithm.split()
    return f"NCCL_ALGO={name},{form[0] if form else 'flat'}"


def compare(ranks: int, hosts: int, size: str, rounds: int) -> None:
    cluster = ("--ranks", ranks, "--hosts", hosts, "--link", LINK)
    plans = goccl("plan", *cluster, "--bytes", size, "--tcp")["candidates"]
    predicted = {setting(plan["algorithm"]): plan["seconds"] * 1e6 for plan in plans if plan["fixed_order"]}
    forced = [argument for name in predicted for argument in ("--also", name)]
    (row,) = goccl("bench", *cluster, "--size", size, "--rounds", rounds, "--peers", "none", *forced)["rows"]
    chosen, *others = row["results"]
    best = min(others, key=lambda result: result["time_us"])
    errors = [predicted[result["name"]] / result["time_us"] - 1 for result in others]
    print(
        f"{hosts} hosts of {ranks // hosts}  {size:>6}  choice {chosen['time_us']:9.0f} µs, "
        f"{chosen['time_us'] / best['time_us']:.2f}x the best forced ({best['name'].removeprefix('NCCL_ALGO=')}); "
        f"predictions off by {min(errors):+.0%} to {max(errors):+.0%}",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", nargs="+", default=["8", "4KiB", "64KiB", "1MiB", "32MiB"])
    options = parser.parse_args()
    for hosts in (4, 2):
        for size in options.size:
            compare(4, hosts, size, ROUNDS.get(size, 5))


if __name__ == "__main__":
    main()
