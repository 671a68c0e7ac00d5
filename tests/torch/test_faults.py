"""Ranks that die, freeze, lag or never come; aborts and Ctrl-C.

The limits on time are far above the promised second, so that they hold on a busy machine, and far below the timeouts
that would otherwise end these waits.
"""

import contextlib
import os
import signal
import socket
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from harness import BLOCKING_WAIT, Job, join, refused, same, spare_group

PROMPT = 10


def reduce_once(rank, device="cpu"):
    tensor = torch.ones(1, device=device)
    dist.all_reduce(tensor)
    return tensor.item()


def reduce_until_failure(rank, device, cause):
    tensor = torch.zeros(1 << 18, device=device)
    with refused(*cause):
        while True:
            dist.all_reduce(tensor)
            tensor[0].item()


@pytest.mark.parametrize(("victim", "when"), [(0, "before"), (2, "before"), (0, "during"), (1, "during")])
def test_a_killed_rank_is_named(device, victim, when):
    survivors = [rank for rank in range(3) if rank != victim]
    with Job(3, device, BLOCKING_WAIT) as job:
        job.run(reduce_once, device=device)
        callers = range(3) if when == "during" else survivors
        job.start(reduce_until_failure, callers, device=device, cause=[f"rank {victim}"])
        time.sleep(0.1)
        job.signal(victim, signal.SIGKILL)
        killed = time.monotonic()
        job.results(survivors)
        assert time.monotonic() - killed < PROMPT


def test_a_frozen_rank_is_named(device):
    with Job(3, device, BLOCKING_WAIT | {"GOCCL_HEARTBEAT_TIMEOUT": "2"}) as job:
        job.signal(1, signal.SIGSTOP)
        job.run(reduce_until_failure, [0, 2], device=device, cause=["rank 1", "unresponsive"])


def test_a_busy_rank_gets_a_warning_and_is_waited_for(device, tmp_path):
    log = tmp_path / "log"
    with Job(2, env={"GOCCL_HEARTBEAT_TIMEOUT": "2", "GOCCL_STALL_WARNING": "0.5"}, joined=False, log=log) as job:
        job.run(join, size=2, path=job.store_path, device=device)
        job.run(reduce_once, device=device)
        job.start(reduce_once, [0], device=device)
        time.sleep(3)
        job.start(reduce_once, [1], device=device)
        assert job.results() == [2, 2]
    assert "rank 1" in log.read_text()
    assert "AllReduce" in log.read_text()


def fail_to_join(rank, missing, **arguments):
    with refused(f"rank {missing}"):
        join(rank, **arguments)


@pytest.mark.parametrize("missing", [0, 2])
def test_a_rank_that_never_starts_is_named(missing):
    with Job(4, env={"GOCCL_INIT_TIMEOUT": "'2s'"}, joined=False) as job:
        job.run(fail_to_join, [r for r in range(4) if r != missing], missing=missing, size=4, path=job.store_path)


def join_as(rank, claims, path, cause):
    with refused(cause):
        join(*claims[rank], path)


@pytest.mark.parametrize(
    ("claims", "cause"),
    [([(0, 3), (1, 3), (1, 3)], "rank 1"), ([(0, 2), (1, 3)], "(?s)2.*3|3.*2")],
    ids=["rank", "size"],
)
def test_ranks_that_disagree_at_the_start(claims, cause):
    with Job(len(claims), joined=False) as job:
        job.run(join_as, claims=claims, path=job.store_path, cause=cause)


def listening_ports(rank):
    ports = []
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            if os.readlink(f"/proc/self/fd/{descriptor}").startswith("socket:"):
                own = socket.socket(fileno=descriptor)
                if own.family != socket.AF_UNIX and own.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                    ports.append(own.getsockname()[1])
                own.detach()
    return ports


def join_while_probed(rank, path):
    joining = threading.Thread(target=join, args=(rank, 2, path))
    joining.start()
    ports = listening_ports(rank)
    while not ports:
        time.sleep(0.01)
        ports = listening_ports(rank)
    probes = [socket.create_connection(("127.0.0.1", ports[0])) for _ in range(2)]
    probes[0].sendall(b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n")  # The other stays silent.
    dist.FileStore(path, -1).set("probed", "")
    joining.join()
    return reduce_once(rank)


def join_after_probes(rank, path):
    dist.FileStore(path, -1).wait(["probed"])
    join(rank, 2, path)
    return reduce_once(rank)


def test_health_probes_during_the_start_do_no_harm():
    with Job(2, joined=False) as job:
        job.start(join_while_probed, [0], path=job.store_path)
        job.start(join_after_probes, [1], path=job.store_path)
        assert job.results() == [2, 2]


def test_a_restarted_job_ignores_what_the_last_left_in_the_store(tmp_path):
    path = str(tmp_path / "store")
    with Job(3, joined=False) as job:  # One that ran.
        job.run(join, size=3, path=path)
    for started in ([0, 1], [2]):  # Two that died while starting.
        with Job(3, joined=False) as job:
            job.start(join, started, size=3, path=path)
            time.sleep(0.3)
    with Job(3, joined=False) as job:
        job.start(join, [1, 2], size=3, path=path)
        time.sleep(0.1)
        job.start(join, [0], size=3, path=path)
        job.results()
        assert job.run(reduce_once) == [3, 3, 3]


@pytest.mark.ranks(2)
def test_abort_ends_a_waiting_call(rank, device):
    with spare_group() as group:
        tensor = torch.ones(1, device=device)
        dist.all_reduce(tensor, group=group)
        tensor.item()
        dist.barrier()
        if rank == 0:
            aborter = threading.Timer(0.1, group.abort)
            aborter.start()
            with refused("abort"):
                dist.all_reduce(tensor, group=group)
                tensor.item()
                dist.barrier(group)
            aborter.join()


@pytest.mark.ranks(3)
@pytest.mark.parametrize("how", ["group", "changed", "monitored"])
def test_timeouts_name_the_late_rank(rank, how):
    brief = timedelta(seconds=0.3)
    with spare_group(timeout=timedelta(seconds=2) if how == "group" else None) as group:
        backend = group._get_backend(torch.device("cpu"))
        if how == "changed":
            backend._set_default_timeout(brief)
        if rank != 1:
            with refused("rank 1", "timed out|timeout"):
                if how == "monitored":
                    group.monitored_barrier(brief)
                else:
                    dist.all_reduce(torch.ones(1), group=group)


@pytest.mark.ranks(2)
def test_ctrl_c_interrupts_a_wait(rank):
    def interrupted(wait):
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            wait()

    with spare_group() as group:
        tensor = torch.ones(1)
        if rank == 0:
            work = dist.all_reduce(tensor, group=group, async_op=True)
            interrupted(work.wait)
        dist.barrier()
        if rank == 0:
            work.wait()  # It went on.
        else:
            dist.all_reduce(tensor, group=group)
        same(tensor, [2])
        dist.barrier()
        if rank == 0:
            interrupted(lambda: dist.all_reduce(tensor, group=group))
            with refused("abort|interrupt"):
                dist.barrier(group)


@pytest.mark.ranks(2)
def test_a_signal_handler_may_shut_down_the_group_that_it_interrupted(rank):
    with spare_group() as group:
        if rank == 0:
            before = signal.signal(signal.SIGTERM, lambda *_: group.shutdown())
            threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGTERM)).start()
            with refused("abort"):
                dist.barrier(group)
            signal.signal(signal.SIGTERM, before)


@pytest.mark.parametrize("missing", [0, 2])
def test_the_groups_timeout_names_a_rank_that_never_starts(missing):
    with Job(3, joined=False) as job:
        present = [rank for rank in range(3) if rank != missing]
        job.run(fail_to_join, present, missing=missing, size=3, path=job.store_path, timeout=timedelta(seconds=3))


@pytest.mark.ranks(3, env={})
def test_the_groups_timeout_names_a_rank_that_omits_new_group(rank):
    dist.barrier()
    if rank != 2:
        with refused("rank 2"):
            dist.new_group(timeout=timedelta(seconds=2))
    dist.barrier()
