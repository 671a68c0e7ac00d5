"""DDP, FSDP2, a captured graph and an abort, on the backend that is named."""

import sys
import time

import task
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel


def ddp():
    model = DistributedDataParallel(task.network().to(device), device_ids=[device.index])
    return task.mean_over_ranks(task.fit(model, device))


def fsdp2():
    model = task.network().to(device)
    for module in (*model, model):
        fully_shard(module)
    return task.mean_over_ranks(task.fit(model, device))


def replay_a_graph():
    source, passed = torch.zeros(100_001, device=device), torch.zeros(100_001, device=device)

    def step():
        total = 2 * source
        dist.all_reduce(total)
        ring = [dist.P2POp(dist.isend, source, (rank + 1) % size), dist.P2POp(dist.irecv, passed, (rank - 1) % size)]
        for work in dist.batch_isend_irecv(ring):
            work.wait()
        return total + passed

    step()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = step()
    for replay in range(20):
        source.fill_(replay + rank)
        graph.replay()
        assert output.unique().tolist() == [2 * size * replay + size * (size - 1) + replay + (rank - 1) % size]
        assert torch.equal(step(), output)


def abort_a_call_that_nobody_joins():
    group, value = dist.new_group(), torch.ones(10, device=device)
    dist.all_reduce(value, group=group)
    dist.barrier()
    if rank == 0:
        dist.all_reduce(value, group=group)
        time.sleep(0.2)
        assert not torch.cuda.current_stream().query()
        group.abort()
        torch.cuda.synchronize()
    dist.barrier()
    if rank != 0:
        group.abort()
    dist.all_reduce(value.fill_(1))
    assert value.unique().tolist() == [size]


backend, start = sys.argv[1:]
task.register(backend)
device = task.own_gpu()
dist.init_process_group(backend, device_id=device if start == "eager" else None)
rank, size = dist.get_rank(), dist.get_world_size()
result = {"ddp": ddp(), "fsdp2": fsdp2()}
replay_a_graph()
abort_a_call_that_nobody_joins()
task.report(result)
dist.destroy_process_group()
