"""NVIDIA's nccl4py on CuPy's arrays: collectives, a split, a grow from two ranks to three, and signals."""

import os
import pickle
import time
from pathlib import Path

import cupy
import nccl.core as nccl
import numpy
from cuda.core import Device

COUNT = 10_007
rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
Device(0).set_current()
stream = cupy.cuda.Stream(non_blocking=True).use()
passed = []


def shared(name, make):
    if rank == 0:
        Path("partial").write_bytes(pickle.dumps(make()))
        Path("partial").rename(name)
    while not Path(name).exists():
        time.sleep(0.01)
    return pickle.loads(Path(name).read_bytes())


def same(name, got, expected):
    numpy.testing.assert_array_equal(got.get(), numpy.ravel(expected), name)
    passed.append(name)


def collectives(comm):
    me, ranks = comm.rank, comm.nranks
    inputs = numpy.random.default_rng(0).integers(100, size=(ranks, ranks, COUNT)).astype("float32")
    mine, root = cupy.asarray(inputs[me].ravel()), ranks - 1
    for name, expected, arguments in [
        ("allreduce", inputs.sum(0), [nccl.SUM]),
        ("reduce", inputs.max(0) * (me == root), [nccl.MAX, root]),
        ("reduce_scatter", inputs.min(0)[me], [nccl.MIN]),
        ("broadcast", inputs[root], [root]),
        ("allgather", inputs, []),
        ("gather", inputs * (me == root), [root]),
        ("scatter", inputs[root, me], [root]),
        ("alltoall", inputs[:, me], []),
    ]:
        output = cupy.zeros(expected.size, "float32")
        getattr(comm, name)(mine, output, *arguments, stream=stream.ptr)
        same(name, output, expected)
    output = cupy.zeros_like(mine)
    with nccl.group():
        comm.send(mine, (me + 1) % ranks, stream=stream.ptr)
        comm.recv(output, (me - 1) % ranks, stream=stream.ptr)
    same("send", output, inputs[me - 1])


def signals(comm):
    me, left, right = comm.rank, (comm.rank - 1) % comm.nranks, (comm.rank + 1) % comm.nranks
    assert (comm.team_lsa, comm.team_rail.n_ranks) == (comm.team_world, 1)
    if "GOCCL_NCCL_VERSION" in os.environ:
        assert comm.host_rma_support and comm.n_lsa_teams == 1
        assert not comm.multimem_support and comm.gin_type == nccl.NcclGinType.NONE
        passed.append("properties")
    source, target = nccl.cupy.empty(COUNT, "int32"), nccl.cupy.empty(2 * COUNT, "int32")
    target.fill(0)
    stream.synchronize()
    comm.register_window(source, nccl.WindowFlag.COLL_SYMMETRIC)
    window = comm.register_window(target, nccl.WindowFlag.COLL_SYMMETRIC)
    for step in range(1, 4):
        source.fill(10 * step + me)
        comm.put_signal(source, right, window, COUNT, stream=stream.ptr)
        comm.wait_signal(nccl.WaitSignalDesc(left), stream=stream.ptr)
        same("put_signal", target, numpy.repeat([0, 10 * step + left], COUNT))
        comm.signal(left, stream=stream.ptr)  # It may put again.
        comm.wait_signal([nccl.WaitSignalDesc(right)], stream=stream.ptr)
    stream.synchronize()
    theirs = cupy.cuda.UnownedMemory(window.get_peer_device_pointer(right, 4 * COUNT), 4 * COUNT, None, 0)
    same("pointer", cupy.ndarray(COUNT, "int32", cupy.cuda.MemoryPointer(theirs, 0)).copy(), [30 + me] * COUNT)
    comm.close_all_resources()


if rank < size - 1:
    small = nccl.Communicator.init(size - 1, rank, shared("first", nccl.get_unique_id))
    collectives(small)
    grown_id = shared("second", small.get_unique_id)
    world = small.grow(size, grown_id if rank == 0 else None)
    small.destroy()
else:
    world = nccl.Communicator().grow(size, shared("second", None), rank)
assert (world.rank, world.nranks) == (rank, size)
collectives(world)
half = world.split(rank % 2, -rank)
assert half.rank == (size - 1 - rank) // 2
collectives(half)
half.destroy()
signals(world)
world.destroy()
if rank == 0:
    Path("result.json").write_text(str(len(passed)))
