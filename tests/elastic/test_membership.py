"""Workers and servers that come and go. tests/network has splits of the network, and the campaign."""

import json
import os
import signal
import subprocess
import urllib.request

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import goccl
from harness import join
from single_process import DEVICES
from workers import GOCCL, digest, eventually, stop_and_check, train

QUICK = {"GOCCL_HEARTBEAT_TIMEOUT": "2"}


def in_order(cluster, count, **options):
    return [cluster.start(**options).await_steps(number) for number in range(1, count + 1)]


@pytest.mark.parametrize("device", DEVICES)
def test_survivors_compute_only_the_shards_that_were_lost(cluster, device):
    first, second, third = in_order(cluster, 3, shards=6, device=device)
    first.signal(signal.SIGKILL)
    second.await_steps(2)
    stop_and_check([second, third], shards=6, device=device)
    computed = second.said("shard") + third.said("shard")
    assert len(set(computed)) == len(computed)
    steps = [step for step, _ in second.said("step")]
    assert steps == list(range(steps[0], steps[-1] + 1))


def test_after_sigterm_no_shard_is_computed_twice(cluster):
    first, second = in_order(cluster, 2)
    first.signal(signal.SIGTERM)
    first.finish()
    stop_and_check([second.await_steps(1)])
    computed = sorted(first.said("shard") + second.said("shard"))
    assert computed == [(step, shard) for step in range(second.said("end")[0][0]) for shard in range(4)]
    assert first.log + second.log == ""


def test_a_worker_that_was_stopped_joins_again(cluster):
    first, second = in_order(cluster, 2, env=QUICK)
    first.signal(signal.SIGSTOP)
    second.await_steps(1)
    first.signal(signal.SIGCONT)
    stop_and_check([first.await_steps(2), second])


def test_a_majority_goes_on_while_the_server_is_down(cluster):
    first, second, third = in_order(cluster, 3, env=QUICK)
    cluster.kill_server()
    first.signal(signal.SIGSTOP)
    second.await_steps(2)
    first.signal(signal.SIGCONT)
    before = len(first.said("step"))
    eventually(lambda: "waiting for" in first.log)
    assert len(first.said("step")) <= before + 1  # It may have been stopped just after a commit.
    cluster.start_server()
    stop_and_check([first.await_steps(3), second, third])


def with_other_threads(say, **arguments):
    torch.set_num_threads(3)
    torch.__version__ = "1.0"
    train(say, before_backward=lambda *_: say("threads", torch.get_num_threads()), **arguments)


def test_a_newcomer_is_refused_or_warned_by_what_differs(cluster):
    first = cluster.start().await_steps(1)
    for options, words in (
        ({"shards": 5}, 'it has "shards=5" where the job has "shards=4"'),
        (
            {"width": 9},
            '"layers.0.weight: torch.float32 [9, 8]" where the job has "layers.0.weight: torch.float32 [400',
        ),
    ):
        assert words in cluster.start(**options).finish(status=1).log
    other = cluster.start(with_other_threads).await_steps(2)
    assert "torch is 1.0 here" in other.log
    assert set(other.said("threads")) == {(1,)}
    stop_and_check([first, other])


def test_a_worker_with_no_server_says_so(cluster):
    cluster.kill_server()
    assert "no server answered within" in cluster.start(env={"GOCCL_INIT_TIMEOUT": "0.3"}).finish(status=1).log


def test_status_and_metrics_show_the_job(cluster):
    first, second, third = in_order(cluster, 3, name="a%20job")
    second.signal(signal.SIGKILL)
    third.signal(signal.SIGTERM)
    first.await_steps(1)

    def jobs():
        found = json.loads(subprocess.check_output([GOCCL, "status", cluster.address, "--json"]))["communicators"]
        return [each for each in found if "elastic" in each]

    (comm,) = eventually(jobs)
    job, pids = comm["elastic"], [worker.process.pid for worker in cluster.workers]
    assert comm["job_name"] == "a job"
    assert [(worker["pid"], worker["shards"]) for worker in job["workers"]] == [(pids[0], 4)]
    changes = {(change["what"], change["pid"]) for change in job["changes"]}
    assert changes == {*(("joined", pid) for pid in pids), ("lost", pids[1]), ("left", pids[2])}
    assert job["step"] >= 9
    assert 0 < job["useful_seconds"] < job["seconds"]
    assert "1 workers" in subprocess.check_output([GOCCL, "status", cluster.address], text=True)
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://{cluster.address}/metrics") as page:
        metrics = page.read().decode()
    assert f'goccl_elastic_changes_total{{id="{comm["job"]}"}} 5\n' in metrics
    assert "a job" not in metrics


def sharded(say, url, rank, store, steps=10**9, **job_options):
    join(rank, 2, store)
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(9, 801), torch.nn.Dropout(), torch.nn.Linear(801, 801))
    mesh = init_device_mesh("cpu", (2,))
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters())
    job = goccl.elastic.Job(url, model, optimizer, shards=3, group=dist.group.WORLD, **job_options)
    try:
        for step in job.steps(steps, lambda *_: model(torch.randn(2, 4, 9)[rank]).square().mean().backward()):
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            say("step", step, job.workers)
    except SystemExit:
        pass
    say("end", job.step, digest(model))


def test_a_worker_of_several_ranks_comes_and_goes_as_a_whole(cluster, tmp_path):
    def start(**options):
        store = os.fspath(tmp_path / f"store{len(cluster.workers)}")
        return [cluster.start(sharded, rank=rank, store=store, **options) for rank in range(2)]

    saving = {"checkpoint": tmp_path / "saved"}
    first = start(**saving)
    first[0].await_steps(1)
    second = start(**saving)
    second[0].await_steps(2)
    first[1].signal(signal.SIGSTOP)
    second[0].await_steps(1)
    first[1].signal(signal.SIGCONT)
    first[0].await_steps(2)
    second[1].signal(signal.SIGKILL)
    second[0].finish(status=1)
    first[0].await_steps(1)
    first[1].signal(signal.SIGTERM)
    ((steps, _),) = first[0].finish().said("end")
    resumed, undisturbed = start(steps=steps + 2, **saving), start(steps=steps + 2, name="other")
    assert [step for step, _ in resumed[0].finish().said("step")] == [steps, steps + 1]
    assert resumed[0].said("end") == undisturbed[0].finish().said("end")
