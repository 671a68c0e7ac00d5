"""Sends and receives between GPUs with no peer access, and between hosts."""

import pytest
import torch
import torch.distributed as dist

from harness import DISTANT_PATHS, Job

pytestmark = pytest.mark.gpu


def ramp(count, start):
    return torch.arange(start, start + count, dtype=torch.int32, device="cuda")


def prepare_an_exchange(rank, count, start):
    global sent, received, expected
    sent, received, expected = ramp(count, start + rank), ramp(count, -1), ramp(count, start + 1 - rank)
    torch.cuda.synchronize()


def exchange(rank):
    """Returns whether the stream is still waiting."""
    batch = [dist.P2POp(dist.isend, sent, 1 - rank), dist.P2POp(dist.irecv, received, 1 - rank)]
    for work in dist.batch_isend_irecv(batch):
        work.wait()
    return not torch.cuda.current_stream().query()


def check_the_exchange(rank):
    assert received.equal(expected)


@pytest.mark.parametrize("path", DISTANT_PATHS)
def test_a_batch_and_its_wait_return_before_the_peer_calls(path):
    hosts, env = DISTANT_PATHS[path]
    with Job(2, "cuda", env, hosts=hosts) as job:
        for count in (100, 1 << 24):
            job.run(prepare_an_exchange, count=count, start=0)
            job.run(exchange)  # A first message may wait for the peer, to connect.
            job.run(check_the_exchange)
            for early, late in [(0, 1), (1, 0)]:
                job.run(prepare_an_exchange, count=count, start=10 + 10 * early)
                assert job.run(exchange, [early]) == [True]
                job.run(exchange, [late])
                job.run(check_the_exchange)


def receive_tags_in_reverse(rank, start):
    messages = {tag: ramp(1 << 26, start + tag) for tag in (7, 3)}  # 256 MiB each, far more than a connection holds.
    if rank == 0:
        for work in [dist.isend(message, 1, tag=tag) for tag, message in messages.items()]:
            work.wait()
        torch.cuda.synchronize()
        return
    received = {tag: torch.zeros_like(messages[tag]) for tag in reversed(messages)}
    for tag, tensor in received.items():
        dist.recv(tensor, 0, tag=tag)
        assert tensor.equal(messages[tag])  # So the first has arrived whole before the second's receive is posted.


@pytest.mark.parametrize("queues", [{}, {"CUDA_DEVICE_MAX_CONNECTIONS": "1"}], ids=["default queues", "one queue"])
@pytest.mark.parametrize("path", DISTANT_PATHS)
def test_large_messages_are_received_in_the_reverse_order_of_their_tags(path, queues):
    hosts, env = DISTANT_PATHS[path]
    with Job(2, "cuda", env | queues, hosts=hosts) as job:
        for start in (0, 100):  # The first round also connects the ranks.
            job.run(receive_tags_in_reverse, start=start)
