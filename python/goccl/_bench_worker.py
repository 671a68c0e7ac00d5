"""One rank of ``goccl bench`` for torch's backends. cmd/goccl/internal/bench/worker.go describes its commands."""

import math
import os
import socket
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

import goccl

_ROOT = 0
_WORD = 8
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def _first_available(new: str, old: str) -> Any:
    """Return torch's function by its new name if it has that. The old name is then a wrapper, which costs time."""
    return getattr(dist, new, None) or getattr(dist, old)


def _exchange(send: torch.Tensor, recv: torch.Tensor, group: dist.ProcessGroup) -> Callable[[], None]:
    rank, size = group.rank(), group.size()
    transfers = [
        dist.P2POp(dist.isend, send, (rank + 1) % size, group),
        dist.P2POp(dist.irecv, recv, (rank - 1) % size, group),
    ]

    def call() -> None:
        for work in dist.batch_isend_irecv(transfers):
            work.wait()

    return call


def _bind(op: str, send: torch.Tensor, recv: torch.Tensor, count: int, group: dist.ProcessGroup) -> Callable[[], Any]:
    """Return the call. `send` and `recv` start at the buffers, and run to the end of the arena."""
    every = count * group.size()
    is_root = group.rank() == _ROOT
    match op:
        case "all_reduce":
            return partial(dist.all_reduce, recv[:count], group=group)
        case "broadcast":
            return partial(dist.broadcast, recv[:count], _ROOT, group=group)
        case "reduce":
            return partial(dist.reduce, recv[:count], _ROOT, group=group)
        case "all_gather":
            all_gather = _first_available("all_gather_single", "all_gather_into_tensor")
            return partial(all_gather, recv[:every], send[:count], group=group)
        case "reduce_scatter":
            reduce_scatter = _first_available("reduce_scatter_single", "reduce_scatter_tensor")
            return partial(reduce_scatter, recv[:count], send[:every], group=group)
        case "all_to_all":
            return partial(dist.all_to_all_single, recv[:every], send[:every], group=group)
        case "gather":
            blocks = list(recv[:every].split(count)) if is_root else None
            return partial(dist.gather, send[:count], blocks, _ROOT, group=group)
        case "scatter":
            blocks = list(send[:every].split(count)) if is_root else None
            return partial(dist.scatter, recv[:count], blocks, _ROOT, group=group)
        case "send_recv":
            return _exchange(send[:count], recv[:count], group)
    raise ValueError(f"unknown operation {op}")


class _Worker:
    """Each ``on_`` method is a command. Every backend is a process group, and they share the arena."""

    def __init__(self) -> None:
        self._device = torch.device("cpu")
        self._backend = ""
        self._groups: dict[str, dist.ProcessGroup] = {}
        self._arena = torch.empty(0, dtype=torch.uint8)
        self._shared = 0
        self._fills: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._prepared: tuple[Any, ...] = ()  # The arguments of _bind.
        self._has_work = False
        self._work: Callable[[], Any] | None = None
        self._call: Callable[[], Any] = lambda: None
        self._barrier: Callable[[], Any] = lambda: None

    def on_env(self, name: str, value: str | None = None) -> None:
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value

    def on_cuda(self, rank: str) -> str:
        if not torch.cuda.is_available():
            raise RuntimeError("torch sees no GPU")
        gpus = torch.cuda.device_count()
        self._device = torch.device("cuda", int(rank) % gpus)
        torch.cuda.set_device(self._device)
        return f"{gpus}\t{torch.cuda.get_device_name(self._device)}"

    def on_work(self) -> None:
        self._has_work = True

    def on_load(self, _abi: str, backend: str) -> str:
        self._backend = backend
        if backend == "nccl":
            name = "NCCL " + ".".join(map(str, torch.cuda.nccl.version()))
        else:
            name = f"goccl {goccl.__version__}" if backend == "goccl" else "Gloo"
        return f"{name} through torch {torch.__version__}"

    def on_join(self, name: str, rank: str, size: str, path: str) -> str:
        if self._groups:
            group: Any = dist.new_group(backend=self._backend)
        else:
            store = dist.FileStore(path, int(size))
            dist.init_process_group(self._backend, store=store, rank=int(rank), world_size=int(size))
            group = dist.group.WORLD
        self._groups[name] = group
        # A backend may connect at its first call, which must see the environment as it is now.
        dist.all_reduce(torch.zeros(1, device=self._device), group=group)
        self._synchronize()
        return rank

    def on_prepare(self, name: str, op: str, type_name: str, *numbers: str) -> None:
        count, _block_bytes, _in_place, send, recv, needed, shared = map(int, numbers)
        self._fills.clear()
        if needed > len(self._arena) or shared != self._shared:
            self._call, self._work, self._prepared = lambda: None, None, ()  # frees the old arena first
            self._arena = torch.empty(0)
            allocate = goccl.shared_empty if shared else partial(torch.empty, device=self._device)
            self._arena, self._shared = allocate(needed + -needed % _WORD, dtype=torch.uint8), shared
        dtype, group = getattr(torch, type_name), self._groups[name]
        self._prepared = op, self._arena[send:].view(dtype), self._arena[recv:].view(dtype), count, group
        self._call = _bind(*self._prepared)
        self._barrier = partial(dist.all_reduce, torch.zeros(1, device=self._device), group=group)
        if self._has_work and self._device.type == "cuda":
            self._work = torch.zeros(256, device=self._device).zero_
        elif self._has_work:
            self._work = partial(self._arena[:needed].bitwise_or_, 0)

    def on_quantize(self, bits: str) -> None:
        op, send, recv, count, group = self._prepared
        send = send[: count if op == "all_reduce" else count * group.size()]
        options = {"group": group, "bits": int(bits), "feedback": torch.zeros_like(send, dtype=torch.float32)}
        if op == "all_reduce":
            self._call = partial(goccl.quantized_all_reduce, send, **options)
        else:
            self._call = partial(goccl.quantized_reduce_scatter, recv[:count], send, **options)

    def on_read(self, offset: str, length: str) -> str:
        data = bytearray(int(length))
        torch.frombuffer(data, dtype=torch.uint8).copy_(self._arena[int(offset) :][: len(data)])
        return data.hex()

    def on_fill(self, offset: str, length: str, tile: str) -> None:
        self._fills += self._pair(int(offset), int(length), tile)

    def on_run(self, bursts: str, calls: str) -> int:
        call, work, total = self._call, self._work, 0
        for _ in range(int(bursts)):
            for part, content in self._fills:
                part.copy_(content)
            self._barrier()
            self._synchronize()
            start = time.perf_counter_ns()
            for _ in range(int(calls)):
                if work is not None:
                    work()
                call()
            self._synchronize()
            total += time.perf_counter_ns() - start
        return total

    def on_expect(self, offset: str, length: str, tile: str) -> str | None:
        region = self._arena[int(offset) :][: int(length)]
        for part, content in self._pair(int(offset), int(length), tile):
            if not torch.equal(part, content):
                first = int((part != content).flatten().to(torch.uint8).argmax())
                at = part.data_ptr() - region.data_ptr() + first * part.element_size()
                at -= at % _WORD
                return f"{at}\t{bytes(region[at : at + _WORD].tolist()).hex()}"
        return None

    def _pair(self, offset: int, length: int, tile: str) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Return pairs of a part of a region and what it should hold: the whole tiles first, and then the remainder.

        They are viewed as the widest integers that fit, since those compare fastest.
        """
        dtype = _INTEGERS[math.gcd(offset, length, _WORD)]
        data = bytearray.fromhex(tile)
        content = torch.frombuffer(data * (_WORD // math.gcd(len(data), _WORD)), dtype=dtype).to(self._device)
        region = self._arena[offset : offset + length].view(dtype)
        rows, rest = divmod(len(region), len(content))
        whole, remainder = region.split([len(region) - rest, rest])
        return [(whole.view(rows, len(content)), content.expand(rows, -1)), (remainder, content[:rest])]

    def _synchronize(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize()


def main() -> None:
    worker = _Worker()
    with socket.socket(socket.AF_UNIX) as coordinator:

        def reply(status: str, results: object) -> None:
            text = "" if results is None else str(results).replace("\n", " ")
            coordinator.sendall(f"{status}\t{text}\n".encode(errors="replace"))

        coordinator.connect("\0" + sys.argv[1])
        reply("ok", "goccl-bench 3")
        try:
            for line in coordinator.makefile("rb"):
                command, *fields = os.fsdecode(line).rstrip("\n").split("\t")
                reply("ok", getattr(worker, "on_" + command)(*fields))
            if dist.is_initialized():
                dist.destroy_process_group()
        except Exception as error:
            reply("error", f"{type(error).__name__}: {error}")
            os._exit(1)  # An orderly exit could wait for the other ranks.


if __name__ == "__main__":
    main()
