"""Rank 0 awaits on one group the echo of what it sends later on another. That hangs if `irecv` waits for its peer."""

import sys

import task
import torch
import torch.distributed as dist

(backend,) = sys.argv[1:]
task.register(backend)
device = task.own_gpu() if torch.cuda.is_available() else torch.device("cpu")
dist.init_process_group(backend)
rank = dist.get_rank()
a, b = dist.new_group(), dist.new_group()
for count in (1000, 1 << 24):
    message = torch.arange(count, dtype=torch.int32, device=device)
    received = torch.zeros_like(message)
    # NCCL too waits for the peer in the first message of each direction, to connect.
    for group, sender in [(a, 1), (b, 0)]:
        (dist.send if rank == sender else dist.recv)(received, 1 - rank, group)
    assert not received.any()

    for _ in range(3):
        message += 1
        if rank == 0:
            for work in [dist.irecv(received, 1, a), dist.isend(message, 1, b)]:
                work.wait()
        else:
            dist.recv(received, 0, b)
            dist.send(received, 0, a)
        assert received.equal(message)
print(f"rank {rank} has every echo", flush=True)
dist.destroy_process_group()
