"""The examples as programs."""

import contextlib
import io
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from goccl import _extension
from harness import QUIET_ENV, TIMEOUT, Job
from launcher import as_under_torchrun, visible_gpus
from single_process import DEVICES

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
QUICK = [
    "ddp",
    "ddp_hooks",
    "ddp_join",
    "ddp_unused",
    "ddp_zero",
    "experts",
    "mesh_2d",
    "multi_site",
    "pipeline",
    "tensor_parallel",
]


@pytest.fixture(scope="module", autouse=True)
def _built():
    _extension.build()


def losses(output):
    return [(float(first), float(last)) for first, last in re.findall(r"loss (\S+) -> (\S+)", output)]


def run_as_main(rank, script, arguments):
    sys.argv = [str(EXAMPLES / f"{script}.py"), *arguments]
    with contextlib.redirect_stdout(io.StringIO()) as output:
        runpy.run_path(sys.argv[0], run_name="__main__")
    return output.getvalue()


def output_of(script, *arguments, size=2):
    with Job(size, joined=False) as job, as_under_torchrun(job, "cpu"):
        return "".join(job.run(run_as_main, script=script, arguments=arguments))


@pytest.mark.parametrize("script", QUICK)
def test_a_script_reports_a_falling_loss(script):
    reports = losses(output_of(script))
    assert reports
    assert all(last < first for first, last in reports)


def test_a_new_job_resumes_where_a_checkpoint_was_saved(tmp_path):
    _, second_half = losses(output_of("checkpoints", "async_save", str(tmp_path)))
    assert losses(output_of("checkpoints", "resume", str(tmp_path))) == [second_half]


@pytest.mark.gpu  # On CPUs, tests/manual runs fsdp2.py that way.
def test_under_torchrun():
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--rdzv-backend", "c10d"]
    command += ["--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1", EXAMPLES / "pipeline.py"]
    env = {**os.environ, **QUIET_ENV, **visible_gpus("cuda")}
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as torchrun:
        try:
            output, _ = torchrun.communicate(timeout=2 * TIMEOUT)
        finally:
            torchrun.terminate()  # Unlike a kill, this lets it end its ranks.
    assert torchrun.returncode == 0
    assert "2 ranks on cuda" in output
    assert [last < first for first, last in losses(output)] == [True, True]


@pytest.mark.parametrize("device", DEVICES)
def test_elastic_training_ends_alike_on_all_workers(device):
    command = [sys.executable, str(EXAMPLES / "elastic.py"), f"--device={device}"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=3 * TIMEOUT, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    assert re.findall(r"training on (\d) workers", result.stdout)[-3:] == ["4", "3", "4"]
    endings = re.findall(r"final loss (\S+), weights (\w+)", result.stdout)
    assert endings == endings[:1] * 4
    assert float(endings[0][0]) < 0.1
