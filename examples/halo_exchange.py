"""Heat spreads round a ring that is cut among the ranks. Each puts its edges into its neighbours' windows.

torchrun --nproc-per-node 4 examples/halo_exchange.py
"""

import numpy as np

import goccl

CELLS, STEPS = 64, 200

with goccl.Communicator.from_env() as comm:
    left, right = (comm.rank - 1) % comm.nranks, (comm.rank + 1) % comm.nranks
    ring = np.random.default_rng(0).random(CELLS * comm.nranks)
    own = slice(CELLS * comm.rank, CELLS * (comm.rank + 1))
    heat = ring[own].copy()

    # A neighbour can be one step ahead, so steps use two pairs of halo cells in turn.
    halos = np.zeros((2, 2))
    window = comm.register_window(halos)
    for step in range(STEPS):
        turn = step % 2
        comm.put_signal(heat[-1:], right, window, 2 * turn)
        comm.put_signal(heat[:1], left, window, 2 * turn + 1)
        comm.wait_signal([goccl.WaitSignalDesc(left), goccl.WaitSignalDesc(right)])
        padded = np.concatenate([halos[turn, :1], heat, halos[turn, 1:]])
        heat = (padded[:-2] + heat + padded[2:]) / 3

    for _ in range(STEPS):
        ring = (np.roll(ring, 1) + ring + np.roll(ring, -1)) / 3
    np.testing.assert_array_equal(heat, ring[own])
    print(f"rank {comm.rank}: the same as one process after {STEPS} steps")
