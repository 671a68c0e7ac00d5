"""Machines that are set up in ways that break other libraries. Each case gets namespaces of its own."""

import os
import shutil
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

from goccl import _paths
from harness import TIMEOUT, Job

UNSHARE = ["unshare", "--map-root-user", "--mount", "--net", "--uts"]

JOB = """
import ctypes, os, sys
import torch, torch.distributed as dist
import goccl

child = os.fork()
rank = int(child == 0)
PR_SET_DUMPABLE = 4  # Without it, the ranks may not read each other's memory.
assert ctypes.CDLL(None).prctl(PR_SET_DUMPABLE, 0, 0, 0, 0) == 0
dist.init_process_group("goccl", store=dist.FileStore(sys.argv[1], -1), rank=rank, world_size=2)
data = torch.full((4 << 20,), rank + 1.0)
dist.all_reduce(data)
assert (data == 3).all()
dist.destroy_process_group()
assert rank == 1 or os.waitpid(child, 0)[1] == 0
"""

SETUPS = {
    "a small shm, and only IPv6": "mount -t tmpfs -o size=1m none /dev/shm; ip address delete 127.0.0.1/8 dev lo",
    "a read-only shm, a dead first interface, and a name that does not resolve": (
        "mount -t tmpfs -o ro none /dev/shm; hostname nowhere.invalid; "
        "ip link add veth0 type veth peer name veth1; ip address add 192.0.2.1/24 dev veth0; ip link set veth0 up"
    ),
}


@pytest.mark.parametrize("name", SETUPS)
def test_a_job_runs_with(name, tmp_path):
    setup = f"ip link set lo up; {SETUPS[name]}"
    if not shutil.which("unshare") or subprocess.run([*UNSHARE, "sh", "-ec", setup], check=False).returncode:
        pytest.skip("namespaces cannot be set up here")
    command = [*UNSHARE, "sh", "-ec", f'{setup}; exec "$@"', "sh", sys.executable, "-c", JOB, tmp_path / "store"]
    env = {**os.environ, "NCCL_DEBUG": "INFO"}
    result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=TIMEOUT, check=False)
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("between hosts=none") == 2


def join_at(rank, url):
    for _ in range(2):  # A name can be used again.
        dist.init_process_group("goccl", init_method=url, rank=rank, world_size=2)
        total = torch.tensor([rank + 1])
        dist.all_reduce(total, group=dist.new_group(backend="gloo"))  # Gloo needs the store.
        dist.all_reduce(total)
        assert total.item() == 6
        dist.destroy_process_group()


def test_ranks_rendezvous_at_a_server():
    with subprocess.Popen(
        [_paths.built("bin/goccl"), "serve", "--listen", "0"], stdout=subprocess.PIPE, text=True
    ) as server:
        try:
            with Job(2, joined=False, env={"GLOO_SOCKET_IFNAME": "lo"}) as job:
                job.run(join_at, url=f"goccl://{server.stdout.readline().split()[-1]}/a%20job")
        finally:
            server.terminate()
    assert server.returncode == 0
