"""A failed CUDA call never passes for a result, and a program that waits on the host can go on with its GPU."""

import os
import signal
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import goccl
from harness import BLOCKING_WAIT, GPU_PATHS, Job, noise, refused, same

pytestmark = pytest.mark.gpu

FAULT = "illegal memory access"


def full(value, count=100_000):
    return torch.full((count,), float(value), device="cuda")


def saves_a_gather(output, mine, directory):
    dist.all_gather_into_tensor(output, mine)
    torch.save(output, directory / "saved.pt")


def reads_an_item(output, mine, directory):
    dist.all_reduce(mine, async_op=True).wait()
    mine[0].item()


def drops_its_work(output, mine, directory):
    dist.all_reduce(mine, async_op=True)
    torch.cuda.synchronize()


def keeps_its_work(output, mine, directory):
    work = dist.all_reduce(mine, async_op=True)
    torch.cuda.synchronize()
    return work


def polls_its_work(output, mine, directory):
    work = dist.all_reduce(mine, async_op=True)
    await_the_failure(work)
    mine[0].item()


def uses_a_future(output, mine, directory):
    dist.all_reduce(mine, async_op=True).get_future().then(lambda done: done.value()[0] + 1).wait()[0].item()


def await_the_failure(work):
    while not work.is_completed():
        time.sleep(0.01)


def destroys_its_group(output, mine, directory):
    work = dist.all_reduce(mine, async_op=True)
    await_the_failure(work)
    dist.destroy_process_group()
    mine[0].item()


def takes_a_future_late(output, mine, directory):
    work = dist.all_reduce(mine, async_op=True)
    await_the_failure(work)
    work.get_future()
    mine[0].item()


def receives(output, mine, directory):
    dist.recv(mine, 1)
    mine[0].item()


def warm_up(rank, captures):
    """Loads every kernel and makes every connection that the programs use, since the host waits for both."""
    global graph, captured
    captured = full(1)
    dist.all_reduce(captured)
    dist.all_gather_into_tensor(full(0, 200_000), captured)
    (dist.send if rank == 1 else dist.recv)(captured, 1 - rank)
    (captured + 1)[0].item()
    dist.all_reduce(captured, async_op=True).wait()  # The first makes torch's pool of streams, which is slow.
    torch.cuda.synchronize()
    if captures:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            dist.all_reduce(captured)
    dist.barrier()


def replays(output, mine, directory):
    graph.replay()
    captured[0].item()


def is_stopped(rank, program, directory):
    tensors = full(0, 200_000), full(1)
    (directory / "began").touch()
    with pytest.raises(RuntimeError, match=FAULT):
        program(*tensors, directory)
        (directory / "went on").touch()


def kill_rank_1_once_rank_0_is_in_its_call(job, directory):
    while not (directory / "began").exists() and not job.pipes[0].poll():
        time.sleep(0.01)
    time.sleep(1)
    job.signal(1, signal.SIGKILL)


PROGRAMS = [saves_a_gather, reads_an_item, drops_its_work, keeps_its_work, polls_its_work, uses_a_future, receives]


@pytest.mark.parametrize(
    ("path", "program"),
    [(path, program) for path in GPU_PATHS for program in (*PROGRAMS, replays)]
    + [("shared GPU", program) for program in (destroys_its_group, takes_a_future_late)],
)
def test_a_program_that_checks_nothing_is_stopped(path, program, tmp_path):
    with Job(2, "cuda", GPU_PATHS[path], log=tmp_path / "log") as job:
        job.run(warm_up, captures=program is replays)
        job.start(is_stopped, [0], program=program, directory=tmp_path)
        kill_rank_1_once_rank_0_is_in_its_call(job, tmp_path)
        try:
            job.results([0])
        except pytest.fail.Exception:
            # After any fault, torch aborts when it frees a tensor that two streams have used.
            job.processes[0].join(5)
            if job.processes[0].exitcode != -signal.SIGABRT:
                print((tmp_path / "log").read_text())
                raise
    assert not (tmp_path / "went on").exists()
    saved = tmp_path / "saved.pt"
    if saved.exists():  # torch opens the file before it reads the tensor.
        with pytest.raises(RuntimeError):
            torch.load(saved)
    assert "rank 1 (host" in (tmp_path / "log").read_text()


def disagrees(rank):
    time.sleep(0.2 * rank)
    tensor = full(1, 100 + rank)
    with pytest.raises(RuntimeError, match=f"{FAULT}|disagree"):
        dist.all_reduce(tensor)
        tensor[0].item()


@pytest.mark.parametrize("path", GPU_PATHS)
def test_ranks_that_disagree_are_stopped(path, tmp_path):
    with Job(2, "cuda", GPU_PATHS[path], log=tmp_path / "log") as job:
        job.run(warm_up, captures=False)
        job.run(disagrees)
    assert "The cause: ranks disagree" in (tmp_path / "log").read_text()


def waits_with_a_timeout(rank, directory):
    works = [dist.all_reduce(full(1), async_op=True) for _ in range(3)]
    (directory / "began").touch()
    with refused("rank 1"):
        works[0].wait(timedelta(seconds=60))
    time.sleep(2.5)  # Longer than a call that nobody has waited for holds its stream.
    torch.cuda.synchronize()
    same(full(1, 3) + 1, [2, 2, 2])


@pytest.mark.parametrize("path", GPU_PATHS)
def test_a_wait_on_the_host_keeps_the_gpu(path, tmp_path):
    with Job(2, "cuda", GPU_PATHS[path]) as job:
        job.run(warm_up, captures=False)
        job.start(waits_with_a_timeout, [0], directory=tmp_path)
        kill_rank_1_once_rank_0_is_in_its_call(job, tmp_path)
        job.results([0])


RANKS, STEPS = 3, 3


def network():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Sequential(nn.Linear(300, 300), nn.Tanh()) for _ in range(4))).cuda()


def train_step(model, optimizer, step, ranks):
    optimizer.zero_grad()
    inputs = torch.cat([noise(RANKS * step + rank, 8, 300) for rank in ranks]).cuda()
    (model(inputs) - inputs).square().mean().backward()
    optimizer.step()


def train_until_rank_2_dies(rank, wrapper):
    """Rank 2 dies in the middle of the backward pass that follows STEPS whole steps."""
    module = network()
    if wrapper == "ddp":
        model = DistributedDataParallel(module, bucket_cap_mb=0.3)
    else:
        for part in (*module, module):
            fully_shard(part)
        model = module
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)

    def weights():
        return [(p if wrapper == "ddp" else p.to_local()).detach().clone() for p in optimizer.param_groups[0]["params"]]

    for step in range(STEPS):
        train_step(model, optimizer, step, [rank])
    completed = weights()
    if rank == 2:
        module[1].register_full_backward_hook(lambda *_: os.kill(os.getpid(), signal.SIGKILL))
    with refused("rank 2"):
        train_step(model, optimizer, STEPS, [rank])

    dist.shrink_group(goccl.failed_ranks(), shrink_flags=dist.distributed_c10d.SHRINK_ABORT)
    count = full(1, 1)
    dist.all_reduce(count)
    same(count, [2])

    alone = network()
    plain = torch.optim.SGD(alone.parameters(), lr=0.5)
    for step in range(STEPS):
        train_step(alone, plain, step, range(RANKS))
    for now, then, whole in zip(weights(), completed, alone.parameters(), strict=True):
        same(now, then)
        torch.testing.assert_close(now, whole.detach() if wrapper == "ddp" else whole.detach().chunk(RANKS)[rank])


@pytest.mark.parametrize("path", GPU_PATHS)
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp2"])
def test_a_blocking_wait_leaves_the_weights_of_a_completed_step(path, wrapper):
    with Job(RANKS, "cuda", GPU_PATHS[path] | BLOCKING_WAIT) as job:
        job.start(train_until_rank_2_dies, wrapper=wrapper)
        job.results([0, 1])


@pytest.mark.ranks(2, env=BLOCKING_WAIT)
def test_under_a_blocking_wait_callbacks_keep_their_place_in_the_order(rank):
    """The callback's call and the next have the same signature, so only their order tells them apart."""

    def reduce_again(done):
        time.sleep(0.02 * rank)
        tensor = done.value()[0] * 10
        dist.all_reduce(tensor)
        return tensor

    for _ in range(5):
        future = dist.all_reduce(full(1, 4), async_op=True).get_future().then(reduce_again)
        time.sleep(0.02 * (1 - rank))
        later = full(3, 4)
        dist.all_reduce(later, async_op=True).wait()
        same(torch.stack([future.wait()[0], later[0]]), [40, 6])


@pytest.mark.ranks(2, env=BLOCKING_WAIT)
def test_under_a_blocking_wait_graphs_and_futures_of_messages_work(rank):
    tensor, received = full(1, 4), full(0, 4)
    dist.all_reduce(tensor)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        dist.all_reduce(tensor)
        dist.all_reduce(tensor, async_op=True).get_future().wait()
    graph.replay()
    future = dist.irecv(received, 1 - rank).get_future()
    dist.send(tensor + rank, 1 - rank)
    same(future.wait()[0], [9 - rank] * 4)
