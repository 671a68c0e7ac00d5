"""groups.py RANK SIZE: does through torch what keepGroups does in ../rank_test.go."""

import socket
import sys

import torch
import torch.distributed as dist

import goccl  # noqa: F401

rank, size = map(int, sys.argv[1:])
torch.set_num_threads(1)
listener = socket.create_server(("127.0.0.1", 0))
print(listener.getsockname()[1], flush=True)
serving = {"is_master": True, "master_listen_fd": listener.detach()} if rank == 0 else {}
store = dist.TCPStore("127.0.0.1", int(input()), wait_for_workers=False, **serving)
dist.init_process_group("goccl", store=store, rank=rank, world_size=size)

groups, values = [], torch.empty(32 << 10)
for line in sys.stdin:
    ending, wanted = line.split()
    while len(groups) < int(wanted):
        groups.append(dist.new_group())
        values.fill_(1)
        dist.all_reduce(values, group=groups[-1], async_op=True).get_future().wait()
        assert values[0] == size
    while len(groups) > int(wanted):
        if ending == "abort":
            groups[-1].abort()
        dist.destroy_process_group(groups.pop())
    print(0, 0, 0, flush=True)
