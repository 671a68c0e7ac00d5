"""What goccl needs of torch's store, and what it leaves there."""

import os
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import goccl
from harness import Job, refused, same


class PlainStore(dist.Store):
    """Has only the four methods that every store must have. Each key is a file, to which every value is appended."""

    def __init__(self, directory):
        super().__init__()
        self.directory = Path(directory)

    def _path(self, key):
        return self.directory / key.encode().hex()

    def _append(self, key, line):
        file = os.open(self._path(key), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        os.write(file, line + b"\n")
        end = os.lseek(file, 0, os.SEEK_CUR)
        os.close(file)
        return self._path(key).read_bytes()[:end].split()

    def set(self, key, value):
        self._append(key, (value.encode() if isinstance(value, str) else value).hex().encode())

    def get(self, key):
        self.wait([key])
        return bytes.fromhex(self._path(key).read_text().split()[-1])

    def add(self, key, amount):
        return sum(map(int, self._append("counter " + key, b"%d" % amount)))

    def wait(self, keys, timeout=None):
        while not all(self._path(key).exists() and self._path(key).stat().st_size for key in keys):
            time.sleep(0.01)


def all_values(directory):
    files = [path for path in Path(directory).iterdir() if not bytes.fromhex(path.name).startswith(b"counter")]
    return [bytes.fromhex(line) for path in files for line in path.read_text().split()]


def holds_an_id(value):
    """Whether an id that can be joined is in the value, as it is or in hexadecimal."""
    start = bytes(goccl.get_unique_id())[:6]  # The magic word and the format.
    return start in value or start.hex().encode() in value


def use(rank, directory, token=None):
    if token:
        os.environ["GOCCL_TOKEN"] = token
    store = PlainStore(directory)
    dist.init_process_group("goccl", store=store, rank=rank, world_size=2)
    for group in (None, dist.new_group()):
        total = torch.ones(1)
        dist.all_reduce(total, group=group)
        same(total, [2])
    dist.barrier()
    dist.destroy_process_group()


def search(rank, directory):
    assert holds_an_id(bytes(goccl.get_unique_id()).hex().encode())
    values = all_values(directory)
    assert values
    assert not any(map(holds_an_id, values))


def intrude(rank, directory):
    store = PlainStore(directory)
    for token in ("", "a guess"):
        os.environ["GOCCL_TOKEN"] = token
        with refused("GOCCL_TOKEN"):
            dist.init_process_group("goccl", store=store, rank=1, world_size=2)
        dist.distributed_c10d._world.group_count = 0  # A failed try has used up the default group's name.


def test_a_plain_store_serves_and_gives_nothing_away(tmp_path):
    with Job(2, joined=False) as job:
        for _ in range(2):  # The second time, the store holds the keys of the first.
            job.run(use, directory=tmp_path)
        job.run(search, [0], directory=tmp_path)


def test_with_a_token_a_writer_of_the_store_cannot_join(tmp_path):
    with Job(3, joined=False) as job:
        job.start(use, [0], directory=tmp_path, token="open sesame")
        job.run(intrude, [2], directory=tmp_path)
        job.start(use, [1], directory=tmp_path, token="open sesame")
        job.results([0, 1])


class FullStore(PlainStore):
    def add(self, key, amount):
        raise OSError("the disk is full")


def use_a_full_store(rank, directory):
    store = FullStore(directory)
    with pytest.raises(OSError, match="the disk is full"):
        dist.init_process_group("goccl", store=store, rank=rank, world_size=2, timeout=timedelta(hours=1))


def test_a_stores_own_exception_reaches_the_program(tmp_path):
    with Job(2, joined=False) as job:
        job.run(use_a_full_store, directory=tmp_path)


def make_a_handle(rank):
    dist.init_process_group("goccl", store=dist.HashStore(), rank=0, world_size=1, enable_reconfigure=True)
    handle = dist.distributed_c10d._get_reconfigure_handle()
    assert not holds_an_id(handle.encode())
    with pytest.raises(ValueError, match="unique id"):
        goccl.Communicator.init(1, 0, bytes.fromhex(handle))


@pytest.mark.skipif(not hasattr(dist.distributed_c10d, "_reconfigure"), reason="this torch cannot reconfigure")
def test_a_reconfigure_handle_is_no_id():
    with Job(1, joined=False) as job:
        job.run(make_a_handle)
