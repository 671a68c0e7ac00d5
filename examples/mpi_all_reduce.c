/* NCCL's interface on host memory, on a machine with no GPU. MPI only starts the ranks and carries the id.
 *
 *   mpicc examples/mpi_all_reduce.c $(PKG_CONFIG_PATH=build/lib/pkgconfig pkg-config --cflags --libs nccl) -o sum
 *   LD_LIBRARY_PATH=build/lib mpirun -n 4 ./sum
 */
#include <mpi.h>
#include <nccl.h>
#include <stdio.h>

static void check(ncclResult_t result) {
  if (result == ncclSuccess) return;
  fprintf(stderr, "%s\n", ncclGetLastError(NULL));
  MPI_Abort(MPI_COMM_WORLD, 1);
}

int main(int argc, char** argv) {
  int rank, size;
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &size);

  ncclUniqueId id;
  ncclComm_t comm;
  if (rank == 0) check(ncclGetUniqueId(&id));
  MPI_Bcast(&id, sizeof id, MPI_BYTE, 0, MPI_COMM_WORLD);
  check(ncclCommInitRank(&comm, size, id, rank));

  float values[] = {1, rank};
  check(ncclAllReduce(values, values, 2, ncclFloat32, ncclSum, comm, NULL)); /* On host memory it is done on return. */
  printf("rank %d: %g ranks, whose numbers add up to %g\n", rank, values[0], values[1]);

  check(ncclCommDestroy(comm));
  return MPI_Finalize();
}
