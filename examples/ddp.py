"""DistributedDataParallel, with the options that change how it communicates.

torchrun --nproc-per-node 2 examples/ddp.py
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from common import fit, job, my_batches, network, say, sgd, weights

OPTIONS: dict[str, dict[str, Any]] = {
    "defaults": {},
    "small buckets": {"bucket_cap_mb": 0.02},
    "bucket views": {"bucket_cap_mb": 0.02, "gradient_as_bucket_view": True},
    "static graph": {"bucket_cap_mb": 0.02, "static_graph": True},
}


def train(device: torch.device, options: str) -> dict[str, Tensor]:
    model = DistributedDataParallel(network().to(device), **OPTIONS[options])
    fit(model, sgd(model), my_batches(device))
    return weights(model.module)


if __name__ == "__main__":
    with job() as device:
        for options in OPTIONS:
            say(options)
            train(device, options)
