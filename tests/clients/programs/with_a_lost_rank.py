"""Rank 1 dies while rank 0 has a call enqueued, whose output rank 0 then saves."""

import os
import signal
import time

import task
import torch
import torch.distributed as dist

dist.init_process_group("nccl", store=dist.FileStore("store", 2), rank=int(os.environ["RANK"]), world_size=2)
mine, everyones = torch.ones(1000, device="cuda"), torch.zeros(2000, device="cuda")
dist.all_reduce(mine)
torch.cuda.synchronize()
if dist.get_rank() == 1:
    time.sleep(1)
    os.kill(os.getpid(), signal.SIGKILL)
dist.all_gather_into_tensor(everyones, mine)
task.report(everyones.tolist())
