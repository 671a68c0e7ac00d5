import json
import signal

import pytest
import torch
import torch.distributed.checkpoint as dcp

from goccl.elastic import _worker
from workers import eventually, in_plain_torch, stop_and_check, train, training


def test_the_next_worker_resumes_after_all_were_lost(cluster, tmp_path):
    saved = tmp_path / "saved"
    options = {"job_options": {"checkpoint": saved, "checkpoint_every": 0.05}}
    workers = [cluster.start(**options).await_steps(count) for count in (1, 2)]
    eventually(lambda: list(saved.glob("step-*")))
    for worker in workers:
        worker.signal(signal.SIGKILL)
    successor = cluster.start(seed=1, **options).await_steps(1)
    assert successor.said("step")[0][0] > 0
    stop_and_check([successor])

    steps = successor.said("end")[0][0]
    assert len(list(saved.iterdir())) == 2
    assert json.loads((saved / f"step-{steps}/job.json").read_text()) == {"version": 1, "step": steps, "ranks": 1}
    bias = {"model.never.bias": torch.zeros(8)}
    with pytest.warns(UserWarning, match="single process"):
        dcp.load(bias, checkpoint_id=saved / f"step-{steps}/rank-0")
    assert bias["model.never.bias"].equal(training()[0].never.bias)


def test_a_finished_job_can_be_made_longer_but_not_from_another_version(cluster, tmp_path):
    options = {"job_options": {"checkpoint": tmp_path / "saved"}}
    cluster.start(steps=2, **options).finish()
    longer = cluster.start(steps=4, **options).finish()
    assert longer.said("step") == [(2, 1), (3, 1)]
    assert longer.said("end") == [(4, in_plain_torch(4, 4))]
    (tmp_path / "saved/step-4/job.json").write_text('{"version": 2}')
    assert "has version 2" in cluster.start(**options).finish(status=1).log


def stops_before_it_publishes(say, **arguments):
    holds_lease, answers = _worker.Worker.holds_lease, []

    def then_stop(worker, worker_id):
        answers.append(holds_lease(worker, worker_id))
        if len(answers) == 1:
            say("confirmed", *answers)
            signal.raise_signal(signal.SIGSTOP)
        return answers[-1]

    _worker.Worker.holds_lease = then_stop
    train(say, **arguments)


def test_a_worker_that_has_lost_the_lease_cannot_publish(cluster, tmp_path):
    saved = tmp_path / "saved"
    old = cluster.start(stops_before_it_publishes, job_options={"checkpoint": saved, "checkpoint_every": 0.1})
    assert eventually(lambda: old.said("confirmed")) == [("True",)]
    (hidden,) = saved.glob(".writing-*")
    new = cluster.start(job_options={"checkpoint": saved}).await_steps(1)
    old.signal(signal.SIGCONT)
    old.await_steps(2)
    assert not (saved / f"step-{hidden.name.rpartition('-')[2]}").exists()
    stop_and_check([old, new])


def test_the_last_checkpoint_is_kept_if_the_server_is_down(cluster, tmp_path):
    saved = tmp_path / "saved"
    options = {"job_options": {"checkpoint": saved}}
    worker = cluster.start(**options).await_steps(1)
    cluster.kill_server()
    worker.signal(signal.SIGTERM)
    steps = worker.finish().said("step")[-1][0] + 1
    assert [path.name for path in saved.iterdir()] == [f"unconfirmed-{steps}"]
    assert f"rename it to step-{steps}" in worker.log

    (saved / f"unconfirmed-{steps}").rename(saved / f"step-{steps}")
    cluster.start_server()
    successor = cluster.start(steps=steps + 1, **options).finish()
    assert successor.said("step") == [(steps, 1)]
