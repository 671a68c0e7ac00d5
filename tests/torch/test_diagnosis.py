"""Reports and traces of calls through torch, on either kind of memory."""

import json
import subprocess
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from goccl import _paths
from harness import BLOCKING_WAIT, TIMEOUT, Job, refused, spare_group


def command(*arguments):
    return subprocess.check_output([_paths.built("bin/goccl"), *arguments], text=True, timeout=TIMEOUT)


def reduce(rank, device, group=None, times=1):
    for _ in range(times):
        tensor = torch.ones(1000, device=device)
        dist.all_reduce(tensor, group=group)
        tensor[0].item()


@pytest.mark.ranks(2)
def test_groups_in_opposite_order_are_a_cycle(rank, device):
    with spare_group(BLOCKING_WAIT) as first, spare_group(BLOCKING_WAIT) as second:
        groups = [first, second] if rank == 0 else [second, first]
        for group in (first, second):
            reduce(rank, device, group)
            group._get_backend(torch.device("cpu"))._set_default_timeout(timedelta(seconds=2))
        with refused("in a cycle", "in the same order"):
            for group in groups:
                reduce(rank, device, group, times=2)  # A CUDA call's failure shows at the next.


def lag(rank, device):
    reduce(rank, device)
    for _ in range(30):
        time.sleep(0.05 * (rank == 1))
        reduce(rank, device)


def test_status_names_the_straggler(device):
    with Job(3, device) as job:
        job.run(lag, device=device)
        pids = [process.pid for process in job.processes]
        everyone = json.loads(command("status", "--json"))["communicators"]
    (ours,) = [each for each in everyone if [rank["pid"] for rank in each["ranks"]] == pids]
    assert max(ours["stragglers"], key=lambda straggler: straggler["times_last"])["rank"] == 1


def destroy(rank):
    dist.destroy_process_group()


def test_a_trace_has_every_call(device, tmp_path):
    with Job(2, device, {"GOCCL_TRACE": str(tmp_path / "events")}) as job:
        job.run(reduce, device=device, times=5)
        job.run(destroy)
    command("trace", tmp_path / "events", "-o", tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert (
        sum(event.get("cat") == "call" and event["ph"] != "e" and "AllReduce" in event["name"] for event in events)
        == 10
    )


@pytest.mark.gpu
def test_doctor_runs_kernels_on_each_gpu(monkeypatch):
    monkeypatch.setenv("CUDA_LAUNCH_BLOCKING", "1")
    report = subprocess.run([_paths.built("bin/goccl"), "doctor", "--json"], capture_output=True, timeout=TIMEOUT)
    found = [each for each in json.loads(report.stdout)["findings"] if each["check"] in ("GPUs", "peer access")]
    assert not [each for each in found if "remedy" in each]
    assert sum("runs goccl's kernels" in each["text"] for each in found) == torch.cuda.device_count()
