"""A sample of PyTorch's suite, and the rules by which the runner judges a whole run."""

import subprocess
import sys
from pathlib import Path

import pytest
from comparison import Result, allowed_failures, find_problem

from goccl import _extension

# Between them: each name that goccl runs under, subgroups, the profiler, pickling, DDP and a listed failure.
PASSING = (
    "DistributedDataParallelCPU",
    "all_gather_object_subgroup",
    "all_reduce_coalesced_group_sum",
    "all_reduce_sum",
    "all_to_all_single_unequal_split",
    "broadcast_group",
    "get_future",
    "send_recv_any_source_torch_profiler",
    "sparse_all_reduce_sum",
)
LISTED = "monitored_barrier_gloo_subgroup"

PASSED, SKIPPED, NOT_RUN = Result("passed"), Result("skipped"), Result("not run")
WORDING = Result("failed", 'Traceback\nAssertionError: "Timed out" does not match "goccl: rank 0 timed out"')
SILENCE = Result("failed", '  with self.assertRaisesRegex(Exception, "Timed out"):\nAssertionError: not raised')


def test_sample_of_the_suite(tmp_path):
    _extension.build()
    pattern = f"^test_({'|'.join([*PASSING, LISTED])})$"
    runner = Path(__file__).with_name("run.py")
    command = [sys.executable, runner, "--backend", "goccl", "-k", pattern, "--results", tmp_path]
    run = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=600, check=False)
    assert run.returncode == 0, run.stdout
    assert f"goccl: {len(PASSING)} passed, 1 failed (1 listed in conformance.md), 0 skipped" in run.stdout


@pytest.mark.parametrize(
    ("goccl", "gloo", "allowed_error", "has_problem"),
    [
        (PASSED, PASSED, None, False),
        (PASSED, PASSED, "Timed out", True),
        (SKIPPED, SKIPPED, None, False),
        (SKIPPED, PASSED, None, True),
        (SKIPPED, PASSED, "Timed out", True),
        (WORDING, PASSED, None, True),
        (WORDING, SKIPPED, None, True),
        (WORDING, None, None, True),
        (WORDING, WORDING, None, False),
        (WORDING, PASSED, "Timed out", False),
        (SILENCE, PASSED, "Timed out", True),
        (NOT_RUN, PASSED, None, True),
        (PASSED, NOT_RUN, None, True),
    ],
)
def test_comparison_with_gloo(goccl, gloo, allowed_error, has_problem):
    assert bool(find_problem(goccl, gloo, allowed_error)) == has_problem


def test_listed_tests_are_in_the_suite():
    import torch

    source = Path(torch.__file__).with_name("testing").joinpath("_internal/distributed/distributed_test.py").read_text()
    assert allowed_failures()
    assert [test for test in allowed_failures() if f"def {test}(" not in source] == []
