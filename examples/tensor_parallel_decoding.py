"""Tensor-parallel decoding in CUDA graphs, with NCCL called through ctypes as vLLM's pynccl calls it.

goccl run --share-gpu -- torchrun --nproc-per-node 4 examples/tensor_parallel_decoding.py

Each step runs an eager prefill, and then replays a graph for each batch size. The program checks that a token's
all-reduced sums have the same bits at every batch size, and that they are the bits of a plain sum in goccl's order.
That order matters from three ranks on. With no GPU, it makes the same calls on host memory, without graphs.
"""

import ctypes
import os
import sys
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

HIDDEN = 2048
SHARD = 8  # the inner width that one rank holds of a layer
LAYERS = 2
PROMPT = 320  # tokens
BATCH_SIZES = (128, 32, 4, 1)  # Largest first, so that the later graphs fit in the memory of the first.
STEPS = 3

NCCL_TYPES = {torch.bfloat16: 9, torch.float32: 7}
NCCL_SUM = 0


class UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_ubyte * 128),)


class Communicator:
    """An NCCL communicator of the default group's ranks. That group only carries the unique id."""

    def __init__(self, device: torch.device) -> None:
        self._nccl = ctypes.CDLL("libnccl.so.2")
        self._nccl.ncclGetErrorString.restype = ctypes.c_char_p
        self._comm = ctypes.c_void_p()
        unique_id = UniqueId()
        if dist.get_rank() == 0:
            self._call("ncclGetUniqueId", ctypes.byref(unique_id))
        dist.broadcast(torch.frombuffer(unique_id.internal, dtype=torch.uint8), 0)
        self._call("ncclCommInitRank", ctypes.byref(self._comm), dist.get_world_size(), unique_id, dist.get_rank())
        self.all_reduce(torch.zeros(1, device=device)).item()  # The first call connects the ranks.

    def all_reduce(self, partial: Tensor) -> Tensor:
        """Enqueue a sum into a new tensor, on the current stream."""
        total = torch.empty_like(partial)
        stream = torch.cuda.current_stream().cuda_stream if partial.is_cuda else None
        self._call(
            "ncclAllReduce",
            ctypes.c_void_p(partial.data_ptr()),
            ctypes.c_void_p(total.data_ptr()),
            ctypes.c_size_t(partial.numel()),
            NCCL_TYPES[partial.dtype],
            NCCL_SUM,
            self._comm,
            ctypes.c_void_p(stream),
        )
        return total

    def destroy(self) -> None:
        self._call("ncclCommDestroy", self._comm)

    def _call(self, name: str, *arguments: object) -> None:
        result = getattr(self._nccl, name)(*arguments)
        if result != 0:
            raise RuntimeError(f"{name}: {self._nccl.ncclGetErrorString(result).decode()}")


def noise(seed: int, *shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def linear(tokens: Tensor, weight: Tensor) -> Tensor:
    """Multiply by a matrix whose number of rows is a power of two, adding in an order that ignores the batch size.

    cuBLAS picks its kernel by the shapes, so with it a token's partial sums would already differ between batch sizes.
    """
    terms = tokens[:, :, None] * weight
    while terms.shape[1] > 1:
        first, second = terms.chunk(2, dim=1)
        terms = first + second
    return terms[:, 0]


class Shard:
    """One rank's slices of the feed-forward layers."""

    def __init__(self, rank: int, device: torch.device) -> None:
        self._up = (noise(2 * rank + 1, LAYERS, HIDDEN, SHARD) / HIDDEN**0.5).to(device)
        self._down = (noise(2 * rank + 2, LAYERS, SHARD, HIDDEN) / SHARD).to(device)

    def partial_sums(self, layer: int, tokens: Tensor) -> Tensor:
        inner = linear(tokens.float(), self._up[layer]).relu()
        return linear(inner, self._down[layer]).to(tokens.dtype)


# Gives the sums over all ranks of one layer, for a batch of tokens.
Layer = Callable[[int, Tensor], Tensor]


def forward(layer: Layer, tokens: Tensor) -> Tensor:
    """Advance the tokens in place, and return their sums, indexed by token and then by layer."""
    sums = []
    for index in range(LAYERS):
        sums.append(layer(index, tokens))
        tokens += sums[-1]
    return torch.stack(sums, dim=1)


class Decoder:
    """Decodes a batch of one size. On a GPU, a step is one replay of a graph."""

    def __init__(self, layer: Layer, tokens: Tensor, earlier: "Decoder | None") -> None:
        self._layer = layer
        self._tokens = tokens.clone()
        self._graph: torch.cuda.CUDAGraph | None = None
        self._sums = forward(layer, self._tokens)  # A warm-up, which loads the kernels before the capture.
        if tokens.is_cuda:
            self._graph = torch.cuda.CUDAGraph()
            pool = earlier._graph.pool() if earlier and earlier._graph else None
            with torch.cuda.graph(self._graph, pool=pool):
                self._sums = forward(layer, self._tokens)
        self._tokens.copy_(tokens)

    def step(self) -> Tensor:
        if self._graph is None:
            return forward(self._layer, self._tokens)
        self._graph.replay()
        return self._sums.clone()  # The graphs share their memory, so the next replay of any may overwrite it.


def ordered_sum(terms: list[Tensor]) -> Tensor:
    """Add in goccl's order: split at the largest power of two below the number of terms, and accumulate in float32."""
    if len(terms) == 1:
        return terms[0].float()
    split = 1 << (len(terms) - 1).bit_length() - 1
    return ordered_sum(terms[:split]) + ordered_sum(terms[split:])


def require_same_bits(actual: Tensor, expected: Tensor, what: str) -> None:
    if not (actual.isfinite().all() and actual.view(torch.uint8).equal(expected.view(torch.uint8))):
        sys.exit(f"rank {dist.get_rank()}, {actual.dtype}: {what}")


def decode_and_check(comm: Communicator, device: torch.device, dtype: torch.dtype) -> None:
    shards = [Shard(rank, device) for rank in range(dist.get_world_size())]

    def parallel(index: int, tokens: Tensor) -> Tensor:
        return comm.all_reduce(shards[dist.get_rank()].partial_sums(index, tokens))

    def alone(index: int, tokens: Tensor) -> Tensor:
        return ordered_sum([shard.partial_sums(index, tokens) for shard in shards]).to(dtype)

    # Every batch ends with the same token, which so has another place in each.
    prompt = noise(0, PROMPT, HIDDEN).to(device, dtype)
    decoders: list[Decoder] = []
    for size in BATCH_SIZES:
        decoders.append(Decoder(parallel, prompt[-size:], decoders[0] if decoders else None))

    # As in a server, the host enqueues all this without waiting for a result.
    prefilled, decoded = [], []
    for step in range(STEPS):
        prefilled.append(forward(parallel, prompt.roll(step, dims=0)))
        decoded.append([decoder.step() for decoder in decoders])

    expected_prefill = forward(alone, prompt.clone())
    tokens = prompt[-max(BATCH_SIZES) :].clone()
    for step in range(STEPS):
        require_same_bits(prefilled[step], expected_prefill.roll(step, dims=0), f"prefill {step} has wrong sums")
        expected = forward(alone, tokens)
        for size, sums in zip(BATCH_SIZES, decoded[step], strict=True):
            where = f"step {step} at batch size {size}"
            require_same_bits(sums, decoded[step][0][-size:], f"{where} differs from the largest batch")
            require_same_bits(sums, expected[-size:], f"{where} has wrong sums")


def main() -> None:
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("gloo")
    comm = Communicator(device)
    for dtype in NCCL_TYPES:
        decode_and_check(comm, device, dtype)
        if dist.get_rank() == 0:
            print(f"{dtype} on {device.type}: the same bits at batch sizes {BATCH_SIZES}", flush=True)
    comm.destroy()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
