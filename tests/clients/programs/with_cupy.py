"""Every call of CuPy's NcclCommunicator, against NumPy."""

import os
import pickle
import time
from pathlib import Path

import cupy
import numpy
from cupy.cuda import nccl

COUNT = 10_007
rank, size, root = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), 1
cupy.cuda.Device(int(os.environ["LOCAL_RANK"])).use()
if rank == 0:
    Path("partial").write_bytes(pickle.dumps(nccl.get_unique_id()))
    Path("partial").rename("id")
while not Path("id").exists():
    time.sleep(0.01)
comm = nccl.NcclCommunicator(size, pickle.loads(Path("id").read_bytes()), rank)
assert (comm.rank_id(), comm.size(), comm.device_id()) == (rank, size, 0)
stream = cupy.cuda.Stream(non_blocking=True).use()
checks = 0


def check(call, expected, *arguments):
    global checks
    output = cupy.zeros(expected.size, expected.dtype)
    call(mine.data.ptr, output.data.ptr, *arguments, stream.ptr)
    numpy.testing.assert_array_equal(output.get(), expected.flatten())
    checks += 1


def ring(source, destination, stream):
    nccl.groupStart()
    comm.send(source, COUNT, kind, (rank + 1) % size, stream)
    comm.recv(destination, COUNT, kind, (rank - 1) % size, stream)
    nccl.groupEnd()


OPERATORS = {
    nccl.NCCL_SUM: numpy.add,
    nccl.NCCL_PROD: numpy.multiply,
    nccl.NCCL_MAX: numpy.maximum,
    nccl.NCCL_MIN: numpy.minimum,
}
for dtype in ("int8", "uint8", "int32", "uint32", "int64", "uint64", "float16", "float32", "float64"):
    kind = getattr(nccl, f"NCCL_{dtype.upper()}")
    inputs = numpy.random.default_rng(0).integers(5, size=(size, size, COUNT)).astype(dtype)
    mine = cupy.asarray(inputs[rank])
    for op, function in OPERATORS.items():
        reduced = function.reduce(inputs, dtype=dtype)
        check(comm.allReduce, reduced, mine.size, kind, op)
        check(comm.reduce, reduced if rank == root else 0 * reduced, mine.size, kind, op, root)
        check(comm.reduceScatter, reduced[rank], COUNT, kind, op)
    check(comm.allGather, inputs, mine.size, kind)
    check(comm.broadcast, inputs[root], mine.size, kind, root)
    check(ring, inputs[rank - 1, 0])
    comm.bcast(mine.data.ptr, mine.size, kind, root, stream.ptr)
    numpy.testing.assert_array_equal(mine.get(), inputs[root])
comm.check_async_error()
comm.destroy()
if rank == 0:
    Path("result.json").write_text(str(checks))
