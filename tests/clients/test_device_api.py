"""Windows and kernels that communicate. The programs in CUDA C++ need nvcc."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from drop_in import torchrun

from harness import QUIET_ENV, TIMEOUT

pytestmark = pytest.mark.clients

ROOT = Path(__file__).parents[2]


def built(name):
    subprocess.run(["make", "-s", f"PYTHON={sys.executable}", f"build/bin/{name}"], cwd=ROOT, check=True)
    return ROOT / "build/bin" / name


def launch(program, ranks, env=lambda rank: {}):
    """Returns the output of each rank."""
    place = {"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks), "MASTER_PORT": f"{os.getpid()}"}
    processes = [
        subprocess.Popen(
            [program],
            env={**os.environ, **QUIET_ENV, **place, "RANK": str(rank), **env(rank)},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for rank in range(ranks)
    ]
    try:
        outputs = [process.communicate(timeout=TIMEOUT)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0] * ranks, outputs
    return outputs


@pytest.mark.parametrize("env", [{}, {"GOCCL_NCCL_VERSION": "23207"}], ids=["default", "newer"])
def test_nccl4py(tmp_path, env):
    """Release 0.7.0 asks for the properties only of a library that says it is 2.32.7."""
    assert torchrun(tmp_path, 3, "with_nccl4py.py", env=env, local_rank_zero=True) == 3 * 9 + 4 + len(env)


def test_torch_symmetric_memory(tmp_path):
    assert torchrun(tmp_path, 3, "with_symmetric_memory.py") == {
        "peer buffer": [3],
        "one-shot all-reduce": [6],
        "all-reduce": [6],
        "put with signal": [2],
        "get": [3],
    }


def test_kernels_compiled_with_nvidias_headers():
    (output,) = launch(built("nvidia_device"), 1, lambda _: {"CUDA_DEVICE_MAX_CONNECTIONS": "32"})
    assert "all checks passed" in output


@pytest.mark.parametrize(
    ("wait", "ending", "outcome"),
    [
        ("barrier", "synchronise", "failed"),
        ("exchange", "synchronise", "failed"),
        ("barrier", "abort", "failed"),
        ("nothing", "synchronise", "succeeded"),
        ("nothing", "abort", "succeeded"),
        ("barrier", "destroy", "succeeded"),
    ],
)
def test_such_a_kernel_does_not_wait_for_ever_for_a_lost_rank(wait, ending, outcome):
    limit = "2s" if ending == "synchronise" else "1h"
    env = {**os.environ, **QUIET_ENV, "GOCCL_HEARTBEAT_TIMEOUT": limit}
    command = [built("nvidia_lost_peer"), wait, ending]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=TIMEOUT, check=True)
    assert set(done.stdout.splitlines()) == {f"the synchronisation {outcome}"}
    assert ending != "synchronise" or "The cause: rank 1 is gone" in done.stderr


def test_the_fused_all_reduce_example():
    for output in launch(built("fused_all_reduce"), 3):
        assert "has all 98304 values right" in output


def test_the_network_example():
    for output in launch(built("network_put"), 3, lambda rank: {"NCCL_HOSTID": f"host{rank}"}):
        assert "in a team of 1, has all 400000 values right" in output
