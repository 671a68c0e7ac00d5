"""NVIDIA's nccl-tests under MPI. NCCL_TESTS names the folder of its programs, built with MPI=1."""

import os
import re
from pathlib import Path

import pytest
from drop_in import run

pytestmark = pytest.mark.clients

REDUCTIONS = ["all_reduce", "reduce", "reduce_scatter"]
MOVES = ["all_gather", "alltoall", "alltoallv", "broadcast", "gather", "hypercube", "scatter", "sendrecv"]
TYPES, OPERATORS = 12, 6
ON_WINDOWS = ["-R", 2, "-e", "32M", "-f", 64, "-n", 2, "-w", 1]
OPEN_MPI = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_btl": "self,vader",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_hwloc_base_binding_policy": "none",
}


def rows(tmp_path, name, ranks, arguments, env=None):
    """Returns how many cases ran, with no wrong value. A hypercube needs a power of two."""
    ranks = 4 if name == "hypercube" and ranks == 3 else ranks
    command = ["mpirun", "-n", ranks, Path(os.environ["NCCL_TESTS"], f"{name}_perf").absolute(), "-b", 8, *arguments]
    output = run(tmp_path, command, ranks, {**OPEN_MPI, "NCCL_TESTS_DEVICE": "0", **(env or {})}, (), not env)
    assert re.search(r"Out of bounds values : 0 OK", output), output
    return len(re.findall(r"^ +\d+ +\d+ +\w+ ", output, re.MULTILINE))


@pytest.mark.parametrize("graph_launches", [0, 2])
@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize("name", REDUCTIONS + MOVES)
def test_every_type_and_operator(tmp_path, name, ranks, graph_launches):
    """At 8 B, 45 KiB and just over 256 MiB: the programs' own checks are slow."""
    sweep = ["-e", "257M", "-f", 5793, "-d", "all", "-n", 1, "-w", 0, "-G", graph_launches]
    options, operators = (["-o", "all"], OPERATORS) if name in REDUCTIONS else ([], 1)
    assert rows(tmp_path, name, ranks, [*sweep, *options]) == 3 * TYPES * operators


@pytest.mark.parametrize(("ranks", "graph_launches"), [(2, 2), (3, 0)])
@pytest.mark.parametrize("name", REDUCTIONS + MOVES)
def test_every_power_of_two(tmp_path, name, ranks, graph_launches):
    assert rows(tmp_path, name, ranks, ["-e", "256M", "-f", 2, "-n", 1, "-w", 0, "-G", graph_launches]) == 26


@pytest.mark.parametrize("name", REDUCTIONS + MOVES)
def test_windows(tmp_path, name):
    assert rows(tmp_path, name, 2, ON_WINDOWS) == 4


@pytest.mark.parametrize(("kernel", "ranks"), [(1, 2), (1, 3), (2, 2)])
@pytest.mark.parametrize("name", ["all_reduce", "alltoall"])
def test_device_kernels(tmp_path, name, kernel, ranks):
    """The programs must be built with the headers of NCCL 2.28.9, and then refuse a library that says it is newer."""
    assert rows(tmp_path, name, ranks, [*ON_WINDOWS, "-D", kernel], {"GOCCL_NCCL_VERSION": "22809"}) == 4
