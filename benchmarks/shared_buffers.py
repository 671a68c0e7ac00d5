"""Times steps of DDP and FSDP2 on two CPU ranks, with their buffers in goccl's shared memory and in ordinary memory."""

import os
import statistics
from collections.abc import Callable

import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule

from ranks import Times, on_ranks, prepare
from training import RANKS, WRAPPERS
from workload import BATCHES, describe, inputs_of, stepper, take_turns

ROUNDS = 20


def time_steps(join: Callable[[str], None], _barrier: object, wrapper: str) -> Times:
    join("goccl")
    assert dist.group.WORLD is not None
    inputs = inputs_of(dist.get_rank(), BATCHES["cpu"], "cpu")
    models: dict[str, nn.Module] = {}
    for name, shared in (("shared", True), ("ordinary", False)):
        os.environ["DDP_DISABLE_COMM_MEM"] = str(int(not shared))
        models[name] = WRAPPERS[wrapper]("cpu", dist.group.WORLD, True)
        for module in models[name].modules():
            if isinstance(module, FSDPModule):
                module.set_allocate_memory_from_process_group_for_comm(shared)
        step = stepper(models[name], inputs)
        for _ in range(2):  # DDP makes its buckets again in the second.
            step()
    return take_turns(models, inputs, ROUNDS)


def main() -> None:
    print(f"{prepare(cuda=False)}; {describe(BATCHES['cpu'])}")
    for wrapper in WRAPPERS:
        times = on_ranks(RANKS, time_steps, wrapper)
        shared, ordinary = (statistics.median(times[name]) for name in ("shared", "ordinary"))
        print(f"{wrapper}, median step: {shared:.0f} ms in shared memory, and {ordinary:.0f} ms in ordinary memory")


if __name__ == "__main__":
    main()
