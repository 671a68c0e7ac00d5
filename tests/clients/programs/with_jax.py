"""JAX's collectives across processes, against NumPy. The argument is the coordinator's address."""

import json
import os
import sys
from pathlib import Path

import jax
import numpy
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

COUNT = 1000
rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
jax.distributed.initialize(
    sys.argv[1], size, rank, local_device_ids=[int(os.environ["LOCAL_RANK"])], coordinator_bind_address=sys.argv[1]
)
mesh, spec = Mesh(numpy.array(jax.devices()), ("ranks",)), PartitionSpec("ranks")
inputs = numpy.random.default_rng(0).integers(100, size=(size, size, COUNT)).astype("float32")


def ragged(x):
    """Rank r sends r + 1 elements of each of its rows."""
    me, everyone = lax.axis_index("ranks"), jax.numpy.arange(size)
    offsets = (COUNT * everyone, 0 * everyone + me + 1, 0 * everyone + COUNT * me, everyone + 1)
    return lax.ragged_all_to_all(x.flatten(), 0 * x.flatten(), *offsets, axis_name="ranks").reshape(x.shape)


ring = [(source, (source + 1) % size) for source in range(size)]
CASES = {
    "psum": (lambda x: lax.psum(x, "ranks"), inputs.sum(0)),
    "pmean": (lambda x: lax.pmean(x, "ranks"), inputs.mean(0)),
    "pmax": (lambda x: lax.pmax(x, "ranks"), inputs.max(0)),
    "pmin": (lambda x: lax.pmin(x, "ranks"), inputs.min(0)),
    "all_gather": (lambda x: lax.all_gather(x, "ranks"), inputs),
    "psum_scatter": (lambda x: lax.psum_scatter(x, "ranks"), inputs.sum(0)[rank]),
    "all_to_all": (lambda x: lax.all_to_all(x, "ranks", 0, 0), inputs[:, rank]),
    "ppermute": (lambda x: lax.ppermute(x, "ranks", ring), inputs[rank - 1]),
    "pshuffle": (lambda x: lax.pshuffle(x, "ranks", range(size)[::-1]), inputs[size - 1 - rank]),
    "pswapaxes": (lambda x: lax.pswapaxes(x, "ranks", 0), inputs[:, rank]),
    "pbroadcast": (lambda x: lax.pbroadcast(x, ("ranks",), 1), inputs[1]),
    "ragged_all_to_all": (ragged, inputs[:, rank] * (numpy.arange(COUNT) <= numpy.arange(size)[:, None])),
}
sharded = jax.make_array_from_process_local_data(NamedSharding(mesh, spec), inputs[rank : rank + 1])
for name, (collective, expected) in CASES.items():
    each = jax.shard_map(
        lambda x, f=collective: f(x[0])[None], mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False
    )
    numpy.testing.assert_array_equal(jax.jit(each)(sharded).addressable_data(0)[0], expected, name)
    print(name, "is right", flush=True)
jax.distributed.shutdown()
if rank == 0:
    Path("result.json").write_text(json.dumps(list(CASES)))
