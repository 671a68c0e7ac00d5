"""A copy of one rank's training state, which can be sent to another worker or stored."""

from __future__ import annotations

import dataclasses
import io
import pickle
import platform
from typing import TYPE_CHECKING, Any

import torch

from goccl.elastic._sums import local

if TYPE_CHECKING:
    from collections.abc import Sequence

    import goccl

_STRUCTURE = "structure"


def traits_of(device: torch.device) -> dict[str, str]:
    """Return what must be equal for two workers to compute equal bits."""
    if device.type == "cuda":
        hardware = torch.cuda.get_device_name(device)
    else:
        hardware = f"{platform.machine()} with {torch.backends.cpu.get_cpu_capability()}, {_cpu_name()}"
    return {"torch": str(torch.__version__), "the hardware": hardware}


def _cpu_name() -> str:
    with open("/proc/cpuinfo", errors="replace") as lines:
        return next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), "unnamed")


def _meshes(model: torch.nn.Module) -> list[Any]:
    return list(dict.fromkeys(p.device_mesh for p in model.parameters() if hasattr(p, "device_mesh")))


@dataclasses.dataclass
class Snapshot:
    """Its tensors are contiguous, and in host memory. One is a pickle of everything else, which names the others."""

    tensors: dict[str, torch.Tensor]

    @classmethod
    def take(cls, model: torch.nn.Module, state: Sequence[Any], facts: dict[str, Any], copy: bool) -> Snapshot:
        """Unless `copy` is set, it may share memory with the model."""
        weights, meshes = model.state_dict(), _meshes(model)
        names = {id(tensor): f"model.{name}" for name, tensor in weights.items()}
        tensors: dict[str, torch.Tensor] = {}

        class Pickler(pickle.Pickler):
            def persistent_id(self, value: Any) -> Any:
                if not isinstance(value, torch.Tensor) or value.layout != torch.strided:
                    return None
                name = names.get(id(value), f"state.{len(tensors)}")
                part = local(value.detach())
                tensors[name] = part.to("cpu", copy=copy, memory_format=torch.contiguous_format).contiguous()
                whole: Any = value
                sharding = None
                if hasattr(value, "device_mesh"):
                    sharding = meshes.index(whole.device_mesh), whole.placements, whole.shape, whole.stride()
                return name, part.is_cuda, torch.empty_like(part, device="meta").stride(), sharding

        structure = io.BytesIO()
        Pickler(structure, protocol=5).dump((facts, weights, [each.state_dict() for each in state]))
        tensors[_STRUCTURE] = torch.frombuffer(bytearray(structure.getbuffer()), dtype=torch.uint8)
        return cls(tensors)

    def load_into(self, model: torch.nn.Module, state: Sequence[Any], device: torch.device) -> dict[str, Any]:
        """Return the facts that it was taken with."""
        tensors, meshes = self.tensors, _meshes(model)

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, described: Any) -> torch.Tensor:
                name, was_on_gpu, strides, sharding = described
                tensor = tensors[name]
                if not name.startswith("model."):  # The model copies its own into place.
                    if strides != tensor.stride():
                        tensor = tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)
                    tensor = tensor.to(device if was_on_gpu else "cpu")
                if sharding is None:
                    return tensor
                from torch.distributed.tensor import DTensor

                mesh, placements, shape, stride = sharding
                return DTensor.from_local(tensor, meshes[mesh], placements, shape=shape, stride=stride)

        facts, weights, states = Unpickler(io.BytesIO(bytes(tensors[_STRUCTURE].tolist()))).load()
        if len(states) != len(state):
            raise ValueError(f"goccl: the job's state has {len(states)} parts, and this worker's has {len(state)}")
        model.load_state_dict(weights)
        for each, saved in zip(state, states, strict=True):
            each.load_state_dict(saved)
        return dict(facts)

    def send(self, comm: goccl.Communicator, worker: int) -> None:
        index = pickle.dumps({name: (tensor.shape, tensor.dtype) for name, tensor in self.tensors.items()})
        for data in (len(index).to_bytes(8, "little"), index, *map(_bytes_of, self.tensors.values())):
            comm.send(data, worker)

    @classmethod
    def receive(cls, comm: goccl.Communicator, worker: int) -> Snapshot:
        length = bytearray(8)
        comm.recv(length, worker)
        index = bytearray(int.from_bytes(length, "little"))
        comm.recv(index, worker)
        described = pickle.loads(index).items()
        tensors = {name: torch.empty(shape, dtype=dtype, device="cpu") for name, (shape, dtype) in described}
        for tensor in tensors.values():
            comm.recv(_bytes_of(tensor), worker)
        return cls(tensors)


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(-1).view(torch.uint8)
