"""Makes every GPU number mean GPU 0, in the calls through which PyTorch's suite names its rank's GPU."""

import functools

import torch
from torch.nn.parallel import DistributedDataParallel

GPU = torch.device("cuda", 0)

_FACTORIES = ("arange", "empty", "full", "ones", "rand", "randint", "randn", "tensor", "zeros")


def _on_gpu_0(device):
    names_gpu = type(device) is int or (isinstance(device, str | torch.device) and str(device).startswith("cuda"))
    return GPU if names_gpu else device


def _redirect(owner, name, position=None):
    original = getattr(owner, name)

    @functools.wraps(original)
    def redirected(*arguments, **options):
        if "device" in options:
            options["device"] = _on_gpu_0(options["device"])
        arguments = [_on_gpu_0(value) if index == position else value for index, value in enumerate(arguments)]
        return original(*arguments, **options)

    setattr(owner, name, redirected)


def _redirect_ddp():
    original = DistributedDataParallel.__init__

    @functools.wraps(original)
    def redirected(self, *arguments, **options):
        if options.get("device_ids"):
            options["device_ids"] = [_on_gpu_0(device) for device in options["device_ids"]]
        if "output_device" in options:
            options["output_device"] = _on_gpu_0(options["output_device"])
        original(self, *arguments, **options)

    DistributedDataParallel.__init__ = redirected


def enter():
    torch.zeros(1, device=GPU)  # Making the context is slow, and some tests have short timeouts.
    for name in _FACTORIES:
        _redirect(torch, name)
    for name in ("cuda", "to"):
        _redirect(torch.Tensor, name, position=1)
    for name in ("set_device", "synchronize"):
        _redirect(torch.cuda, name, position=0)
    _redirect(torch.cuda.Stream, "__new__", position=1)
    _redirect_ddp()
