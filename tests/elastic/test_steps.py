"""What a step computes, beside plain torch."""

import functools
import pickle
import random
import signal
import time

import pytest
import torch
from torch import nn

import goccl
from goccl.elastic import _order, _snapshot
from harness import noise, ordered_sum, same_bits
from single_process import DEVICES
from workers import digest, eventually, stop_and_check, training

NOWHERE = "goccl://127.0.0.1:1/unused"


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("shards", "dtype"), [(7, torch.float32), (3, torch.bfloat16)], ids=str)
def test_any_number_of_workers_gives_the_bits_of_plain_torch(cluster, device, shards, dtype):
    options = {"shards": shards, "dtype": dtype, "device": device}
    for count in range(1, 5):  # With three shards, the last is a spare.
        cluster.start(seed=count - 1, **options).await_steps(count)
    stop_and_check(cluster.workers, **options)


@pytest.mark.parametrize("seed", range(30))
def test_shards_in_any_hands_add_up_in_the_fixed_order(seed):
    chance = random.Random(seed)
    root, workers = range(chance.randint(1, 20)), chance.randint(1, 4)
    terms, owners = [noise(100 * seed + shard, 50) for shard in root], chance.choices(range(workers), k=len(root))
    if seed % 2:
        owners = [shard // 4 for shard in root]
    held = [{} for _ in range(max(owners) + 1)]
    for shard in chance.sample(root, len(root)):
        own = held[owners[shard]]
        chain, node = _order.merges(shard, own, root)
        own[node] = functools.reduce(torch.add, (own.pop(other) for other in chain), terms[shard])
    nodes = _order.subtrees(owners, root)
    assert nodes == {node: worker for worker, own in enumerate(held) for node in own}
    parts = {node: held[worker][node] for node, worker in nodes.items()}
    same_bits(_order.total(parts, root), ordered_sum(terms))
    if _order.is_order_of_ranks(nodes, len(held)):
        same_bits(ordered_sum(list(parts.values())), ordered_sum(terms))


def with_late_gradients(say, url, how, steps=10**9):
    model, optimizer, _ = training()

    def backward(step, shard):
        for _ in range(1 + step // 4 % 3 if how == "more passes" else 1):
            model().backward()
        if how == "clipping":
            nn.utils.clip_grad_norm_(model.parameters(), 1e-3)
        for parameter in model.layers.parameters() if how == "clamping" and step > 2 else ():
            parameter.grad.data.clamp_(-1e-4, 1e-4)
        return shard

    job = goccl.elastic.Job(url, model, optimizer, shards=4)
    for step in job.steps(steps, backward):
        assert job.loss == 1.5
        optimizer.step()
        say("digest", step, digest(model))
        say("step", step, job.workers)


@pytest.mark.parametrize("how", ["more passes", "clipping", "clamping"])
def test_gradients_that_change_after_they_were_sent_still_count(cluster, how):
    first = cluster.start(with_late_gradients, how=how).await_steps(1)
    cluster.start(with_late_gradients, how=how).await_steps(2, count=12)
    first.signal(signal.SIGTERM)
    cluster.workers[1].signal(signal.SIGKILL)
    digests = first.finish().said("digest")
    assert cluster.start(without_overlap, name="other", how=how, steps=len(digests)).finish().said("digest") == digests


def without_overlap(say, **arguments):
    goccl.elastic._shards._Pass.overlap = lambda *_: None
    with_late_gradients(say, **arguments)


def pause(seconds, _step, _shard):
    time.sleep(seconds)


def test_a_slow_worker_gets_fewer_shards(cluster):
    fast = cluster.start(shards=8, before_backward=functools.partial(pause, 0.01)).await_steps(1)
    slow = cluster.start(shards=8, before_backward=functools.partial(pause, 0.1)).await_steps(2)
    eventually(lambda: sum(step == fast.said("step")[-1][0] for step, _ in fast.said("shard")) >= 6)
    stop_and_check([fast, slow], shards=8)


def fail_in_shard_3(step, shard):
    if step > 5 and shard == 3:
        raise goccl.Error("this looks like a fault, but is the user's")


def test_an_error_in_the_users_code_is_raised_as_it_is(cluster):
    healthy = cluster.start().await_steps(1, count=6)
    faulty = cluster.start(before_backward=fail_in_shard_3).finish(status=1)
    assert faulty.log.count("goccl.Error: this looks like") == 1
    assert [shard for _, shard in faulty.said("shard")].count(3) == 1
    stop_and_check([healthy.await_steps(1)])


def forgetful(say, url):
    model, optimizer, _ = training()
    job = goccl.elastic.Job(url, model, shards=2)
    for step in job.steps(10**9, lambda *_: model().backward()):
        optimizer.step()
        say("step", step, job.workers)


def test_a_worker_without_the_optimizers_state_fails(cluster):
    first = cluster.start(forgetful).await_steps(1)
    assert "weights differ from the first worker's" in cluster.start(forgetful).finish(1).log
    first.await_steps(1)


def drifting(say, url, hardware=None):
    """It changes all its weights once, after its third step."""
    if hardware:
        _snapshot._cpu_name = lambda: hardware
    model, optimizer, scheduler = training()
    job = goccl.elastic.Job(url, model, [optimizer, scheduler], shards=4)
    for count, step in enumerate(job.steps(10**9, lambda *_: model().backward())):
        optimizer.step()
        scheduler.step()
        for parameter in model.parameters() if count == 2 else ():
            parameter.data += 0.01
        say("step", step, job.workers)


def test_no_step_has_the_gradients_of_a_worker_that_has_drifted(cluster):
    sound = [cluster.start().await_steps(1), cluster.start().await_steps(2)]
    drifted = cluster.start(drifting).finish(1)
    assert len(drifted.said("step")) == 3
    assert "weights differ from the first worker's" in drifted.log
    sound[1].await_steps(2)
    stop_and_check(sound)


def test_weights_may_differ_once_a_job_has_had_unequal_hardware(cluster):
    first = cluster.start().await_steps(1)
    other = cluster.start(drifting, hardware="another CPU").await_steps(2, count=6)
    assert "so the bits may differ" in other.log
    other.signal(signal.SIGTERM)
    other.finish()
    first.await_steps(1)
    cluster.start(drifting).await_steps(2, count=6)  # It could have taken its weights from the other kind.


def with_a_scaler(say, url):
    model, optimizer, _ = training()
    model.register_buffer("calls", torch.zeros(()), persistent=False)
    model.register_forward_hook(lambda module, _inputs, output: output + 0 * module.calls.add_(1))
    scaler = torch.amp.GradScaler("cpu", growth_interval=2)
    job = goccl.elastic.Job(url, model, [optimizer, scaler], shards=1)
    for step in job.steps(10**9, lambda *_: scaler.scale(model()).backward()):
        scaler.step(optimizer)
        scaler.update()
        say("digest", step, digest(model), scaler.get_scale())
        say("step", step, job.workers)


def test_a_spare_worker_follows_the_loss_scale(cluster):
    first, spare = (cluster.start(with_a_scaler).await_steps(count) for count in (1, 2))
    followed = set(spare.said("digest"))
    assert followed <= set(first.await_steps(2).said("digest"))
    assert first.log.count("a shard has changed 'calls'") == 1


def test_what_could_not_give_equal_bits_is_refused():
    job, model = functools.partial(goccl.elastic.Job, NOWHERE, shards=2), nn.Linear(2, 2)
    foreign = torch.optim.SGD([nn.Parameter(torch.ones(1))])
    unpicklable = torch.optim.SGD([{"params": model.parameters(), "note": lambda: 0}])
    for make, kind, words in (
        (lambda: job(nn.Linear(2, 2).double()), TypeError, "'weight' is torch.float64"),
        (lambda: job(nn.ReLU()), ValueError, "parameters to train"),
        (lambda: job(model, [foreign]), ValueError, "SGD has a parameter that is not in the model"),
        (lambda: job(model, [3]), TypeError, "int, which lacks state_dict"),
        (lambda: next(job(model, unpicklable).steps(1, print)), (AttributeError, pickle.PicklingError), "lambda"),
        (lambda: job(model, shards=0), ValueError, "1 to 4096 shards, not 0"),
        (lambda: job(model, shards=2.0), ValueError, "shards must be an integer"),
        (lambda: job(model, checkpoint_every=0), ValueError, "checkpoint_every is 0"),
        (lambda: goccl.elastic.Job("head:29550", model, shards=1), ValueError, "goccl://host:port/JOB"),
    ):
        with pytest.raises(kind, match=words):
            make()
