"""What a job asks of a model, and what all of its workers must have in common."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING:
    from collections.abc import Sequence


def check_trainable(model: torch.nn.Module, state: Sequence[Any], group: Any) -> torch.device:
    """Refuse what would silently train differently on each worker. Return the model's device."""
    if any(isinstance(module, torch.nn.parallel.DistributedDataParallel) for module in model.modules()):
        raise TypeError("goccl: a Job takes the place of DistributedDataParallel; pass the module itself")
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    devices = {parameter.device for parameter in trained.values()}
    if len(devices) != 1:
        raise ValueError(f"goccl: the model must have parameters to train on one device, not on {len(devices)}")
    for name, parameter in trained.items():
        if parameter.dtype not in (torch.float32, torch.float16, torch.bfloat16):
            raise TypeError(f"goccl: {name!r} is {parameter.dtype}, whose gradients a sum in float32 cannot hold")
        if hasattr(parameter, "device_mesh") and parameter.device_mesh.size() > (group.size() if group else 1):
            raise ValueError(f"goccl: {name!r} is spread over several ranks; pass their process group as group=")
    own = set(model.parameters())
    for each in state:
        if not (hasattr(each, "state_dict") and hasattr(each, "load_state_dict")):
            raise TypeError(f"goccl: state has a {type(each).__name__}, which lacks state_dict or load_state_dict")
        if any(p.requires_grad and p not in own for g in getattr(each, "param_groups", ()) for p in g["params"]):
            raise ValueError(f"goccl: the {type(each).__name__} has a parameter that is not in the model")
    return devices.pop()


def terms_of(model: torch.nn.Module, state: Sequence[Any]) -> str:
    """Describe them in lines, of which a refusal quotes the first that differs."""
    lines = [f"a model on {next(p for p in model.parameters() if p.requires_grad).device.type}"]
    for name, value in model.state_dict(keep_vars=True).items():
        if isinstance(value, torch.Tensor):
            order = "" if value.is_contiguous() else f", with strides {list(value.stride())}"
            frozen = ", frozen" if isinstance(value, torch.nn.Parameter) and not value.requires_grad else ""
            sharding = getattr(value, "placements", "")
            lines.append(f"{name}: {value.dtype} {list(value.shape)}{sharding}{order}{frozen}")
    return "\n".join([*lines, *(f"state: {type(each).__name__}" for each in state)])
