"""An all-reduce of NumPy arrays, with no torch.

mpirun -n 2 python examples/numpy_all_reduce.py
"""

import numpy as np

import goccl

with goccl.Communicator.from_env() as comm:
    values = np.full(4, comm.rank + 1.0)
    comm.allreduce(values, values, goccl.SUM)
    if comm.rank == 0:
        print(comm.nranks, "ranks:", values)
