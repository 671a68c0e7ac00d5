"""Runs a Python program as torchrun would, with its ranks on one GPU and divided among simulated hosts.

The ranks are forks of this process, so torch is imported only once.
"""

import argparse
import faulthandler
import os
import runpy
import signal
import socket
import sys

import torch
import torch._dynamo  # Optimizers and DDP import it.
import torch.distributed as dist


def run_rank(rank, options, port):
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # torch sends it when the launcher dies, even to a rank that is stuck.
    faulthandler.dump_traceback_later(options.timeout, exit=True)
    torch.set_num_threads(1)
    os.environ.update(RANK=str(rank), LOCAL_RANK="0", WORLD_SIZE=str(options.ranks))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), TORCHELASTIC_USE_AGENT_STORE="True")
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    if options.hosts > 1:
        os.environ["NCCL_HOSTID"] = f"host{rank * options.hosts // options.ranks}"
    sys.argv = [options.program, *options.arguments]
    sys.path[0] = os.path.dirname(os.path.abspath(options.program))
    runpy.run_path(options.program, run_name="__main__")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--timeout", type=float, default=90, help="seconds until a rank prints its stacks and exits")
    parser.add_argument("ranks", type=int)
    parser.add_argument("hosts", type=int)
    parser.add_argument("program")
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    options = parser.parse_args()

    listener = socket.create_server(("127.0.0.1", 0))
    host, port = listener.getsockname()
    job = torch.multiprocessing.start_processes(
        run_rank, (options, port), options.ranks, join=False, start_method="fork"
    )
    # The store has a thread, so it starts after the forks.
    _store = dist.TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    while not job.join():
        pass


if __name__ == "__main__":
    main()
