"""Flat float32 sums of gradients, and their sum over the workers."""

from __future__ import annotations

import itertools
import time
from typing import TYPE_CHECKING, Any

import torch

import goccl
from goccl.elastic import _order

if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence

# In elements, as in DDP. The first is small, so that communication starts early.
_FIRST_BUCKET, _BUCKET = 1 << 18, 25 << 18


def local(tensor: torch.Tensor) -> torch.Tensor:
    """Return this rank's part of a DTensor, or any other tensor as it is."""
    part: torch.Tensor = tensor.to_local() if hasattr(tensor, "to_local") else tensor
    return part


def shaped_like(whole: Any, part: torch.Tensor) -> torch.Tensor:
    """Undo `local`."""
    if not hasattr(whole, "to_local"):
        return part
    from torch.distributed.tensor import DTensor

    return DTensor.from_local(part, whole.device_mesh, whole.placements, shape=whole.shape, stride=whole.stride())


class Layout:
    """Where each gradient lies in a sum. A tail follows them, with the loss and a count of each parameter's uses."""

    def __init__(self, parameters: Sequence[torch.Tensor]) -> None:
        self.device = parameters[0].device
        self.shapes = [torch.empty_like(local(parameter.detach()), device="meta") for parameter in parameters]
        self.starts = [0, *itertools.accumulate(shape.numel() for shape in self.shapes)]
        self.tail = slice(self.starts[-1], self.starts[-1] + 1 + len(parameters))
        self.buckets: list[slice] = []
        self.bucket_of: list[int] = []
        start = 0
        for end in self.starts[1:]:
            self.bucket_of.append(len(self.buckets))
            if end - start >= (_BUCKET if self.buckets else _FIRST_BUCKET) and end < self.tail.start:
                self.buckets.append(slice(start, end))
                start = end
        self.buckets.append(slice(start, self.tail.stop))


class Sum:
    """One float32 for each gradient of the model."""

    def __init__(self, layout: Layout) -> None:
        flat = torch.empty(layout.tail.stop, dtype=torch.float32, device=layout.device)
        places = zip(layout.shapes, layout.starts, strict=False)
        self.gradients = [flat.as_strided(shape.shape, shape.stride(), start) for shape, start in places]
        self.buckets, self.tail = [flat[bucket] for bucket in layout.buckets], flat[layout.tail]


def sum_over_workers(
    comm: goccl.Communicator, nodes: Mapping[range, int], own: Mapping[range, torch.Tensor], out: torch.Tensor
) -> None:
    """Add up all nodes, of which this worker has some. It leaves those as they are, so that it can be repeated."""
    root = range(max(node.stop for node in nodes))
    stream = torch.cuda.current_stream(out.device) if out.is_cuda else None
    if comm.nranks == 1:
        out.copy_(own[root])
    elif _order.is_order_of_ranks(nodes, comm.nranks):
        comm.allreduce(next(iter(own.values())), out, stream=stream)
    else:
        # Each worker sums one slice of every node, and then gives the others that sum.
        slices = out.tensor_split(comm.nranks)
        mine, others = slices[comm.rank], [worker for worker in range(comm.nranks) if worker != comm.rank]
        parts = {node: torch.empty_like(mine) for node in nodes if node not in own}
        with goccl.group():
            for node, part in parts.items():
                comm.recv(part, nodes[node], stream=stream)
            for node in filter(own.__contains__, nodes):
                theirs = own[node].tensor_split(comm.nranks)
                parts[node] = theirs[comm.rank]
                for worker in others:
                    comm.send(theirs[worker], worker, stream=stream)
        await_stream(comm, stream)
        mine.copy_(_order.total(parts, root))
        with goccl.group():
            for worker in others:
                comm.recv(slices[worker], worker, stream=stream)
                comm.send(mine, worker, stream=stream)
    await_stream(comm, stream)


def await_stream(comm: goccl.Communicator, stream: Any) -> None:
    """Raise a CUDA call's failure. It would hold the stream, and so cannot be waited for in the usual way."""
    while stream is not None:
        done = stream.query()
        if failure := comm.get_async_error():
            comm.revoke()
            stream.synchronize()
            raise failure
        if done:
            return
        time.sleep(20e-6)
