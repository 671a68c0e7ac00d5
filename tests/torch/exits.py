"""Jobs whose ranks leave through the interpreter's own exit. Prints each job's exit statuses as JSON.

Ranks are forked before goccl is first used, which saves importing torch in each.
"""

import functools
import gc
import json
import os
import signal
import sys
import threading
import time
import types

import torch
import torch.distributed as dist

import goccl  # noqa: F401
from blocked_threads import await_sleep


def store(job):
    return dist.FileStore(os.path.join(sys.argv[1], job.__name__), -1)


def store_barrier(job, rank):
    """A barrier that does not use goccl, so that no rank exits before the other has made its calls."""
    shared = store(job)
    shared.set(f"ready {rank}", "")
    shared.wait([f"ready {1 - rank}"])


def group_never_destroyed(rank):
    dist.all_reduce(torch.ones(1), async_op=True).get_future().wait()


def work_pending(rank):
    global pending
    other = dist.new_group()
    dist.irecv(torch.zeros(1 << 20), 1 - rank, tag=1)
    pending = dist.irecv(torch.zeros(1 << 20), 1 - rank, tag=2)
    dist.all_reduce(torch.ones(1 << 22), group=[None, other][rank], async_op=True).get_future().then(lambda _: None)
    store_barrier(work_pending, rank)


def callbacks_running(rank):
    for _ in range(50):
        dist.all_reduce(torch.ones(1 << 16), async_op=True).get_future().then(lambda _: time.sleep(0.001))
    store_barrier(callbacks_running, rank)


def root_leaves_first(rank):
    tensor = torch.full((100,), float(rank))
    if rank == 1:
        store(root_leaves_first).wait(["exited"])
    dist.broadcast(tensor, 0)
    assert not tensor.any()


def forked_children(rank):
    global pending
    pending = dist.irecv(torch.zeros(1), 1 - rank)
    pending.get_future()
    for batch in torch.utils.data.DataLoader(range(8), batch_size=2, num_workers=2, multiprocessing_context="fork"):
        expected = 2 * batch
        dist.all_reduce(batch)
        assert torch.equal(batch, expected)
    child = os.fork()
    if child == 0:
        try:
            dist.barrier()
        except dist.DistBackendError as error:
            sys.exit(5 if "fork" in str(error) else str(error))
        sys.exit("a child used its parent's group")
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 5
    dist.barrier()


class Late:
    """Calls a function while the interpreter is finalizing, and then keeps it at that for a while."""

    def __init__(self, function):
        self.function, self.sleep = function, time.sleep

    def __del__(self):
        self.function()
        self.sleep(0.5)


def daemon_threads_in_calls(rank):
    """Each thread's call fails when the other rank leaves, by which time Python no longer runs threads."""
    groups = [dist.new_group() for _ in range(3)]
    if rank == 1:
        reader = os.open(os.path.join(sys.argv[1], "finalizing"), os.O_RDONLY)
        os.read(reader, 1)
        os._exit(41)
    calls = (
        lambda: dist.recv(torch.zeros(1), 1),
        lambda: dist.all_reduce(torch.ones(1), group=groups[0]),
        lambda: dist.barrier(groups[1]),
        lambda: dist.all_reduce(torch.ones(1), group=groups[2], async_op=True).wait(),
        dist.new_group,
    )
    for call in calls:
        thread = threading.Thread(target=call, daemon=True)
        thread.start()
        await_sleep(thread)
    writer = os.open(os.path.join(sys.argv[1], "finalizing"), os.O_WRONLY)
    sys.modules["late"] = types.ModuleType("late")
    sys.modules["late"].late = Late(functools.partial(os.close, writer))


def run(job):
    ranks = []
    for rank in range(2):
        pid = os.fork()
        if pid == 0:
            signal.alarm(40)
            dist.init_process_group("goccl", store=store(job), rank=rank, world_size=2)
            job(rank)
            sys.exit(40 + rank)
        ranks.append(pid)
    statuses = []
    for pid in ranks:
        statuses.append(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        store(job).set("exited", "")
    return statuses


JOBS = (
    group_never_destroyed,
    work_pending,
    callbacks_running,
    root_leaves_first,
    forked_children,
    daemon_threads_in_calls,
)

if __name__ == "__main__":
    os.mkfifo(os.path.join(sys.argv[1], "finalizing"))
    gc.freeze()  # Or each rank spends its exit on collecting torch.
    print(json.dumps({job.__name__: run(job) for job in JOBS}))
