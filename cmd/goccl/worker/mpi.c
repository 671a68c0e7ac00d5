/* MPICH's and Open MPI's ABIs. They differ in their handles, which are ints in one and addresses in the other. Either
 * kind travels in a register or a stack slot of pointer size, so one set of prototypes serves both. */
#include <dlfcn.h>
#include <stdint.h>
#include <string.h>

#include "worker.h"

typedef intptr_t Handle;

typedef int Reducing(const void* send, void* recv, int count, Handle type, Handle op, Handle comm);
typedef int Unrooted(const void* send, int, Handle, void* recv, int, Handle, Handle comm);
typedef int Rooted(const void* send, int, Handle, void* recv, int, Handle, int root, Handle comm);

static struct {
  int (*Get_library_version)(char* text, int* length);
  int (*Init)(int* argc, char*** argv);
  int (*Finalize)(void);
  int (*Comm_rank)(Handle comm, int* rank);
  int (*Comm_size)(Handle comm, int* size);
  int (*Bcast)(void* data, int count, Handle type, int root, Handle comm);
  int (*Reduce)(const void* send, void* recv, int count, Handle type, Handle op, int root, Handle comm);
  int (*Sendrecv)(const void* send, int, Handle, int to, int tag, void* recv, int, Handle, int from, int, Handle comm,
                  void* status);
  Reducing *Allreduce, *Reduce_scatter_block;
  Unrooted *Allgather, *Alltoall;
  Rooted *Gather, *Scatter;
} mpi;

/* By NCCL's type code. MPI has no floats narrower than 32 bits. */
static const struct {
  Handle mpich;
  const char* openmpi;
} kTypeHandles[kTypes] = {
    [0] = {0x4c000137, "ompi_mpi_int8_t"},  [1] = {0x4c00013b, "ompi_mpi_uint8_t"},
    [2] = {0x4c000439, "ompi_mpi_int32_t"}, [3] = {0x4c00043d, "ompi_mpi_uint32_t"},
    [4] = {0x4c00083a, "ompi_mpi_int64_t"}, [5] = {0x4c00083e, "ompi_mpi_uint64_t"},
    [7] = {0x4c00040a, "ompi_mpi_float"},   [8] = {0x4c00080b, "ompi_mpi_double"},
};

static Handle world, sum, types[kTypes];
static void *in_place, *ignore_status;
static int rank, size;

/* Open MPI's plugins look for its symbols in the global scope. */
static void* open_mpi(const char* path) {
  void* library = open_library(path, RTLD_GLOBAL);
#define FIND(name) mpi.name = need_symbol(library, "MPI_" #name)
  FIND(Get_library_version);
  FIND(Init);
  FIND(Finalize);
  FIND(Comm_rank);
  FIND(Comm_size);
  FIND(Bcast);
  FIND(Reduce);
  FIND(Sendrecv);
  FIND(Allreduce);
  FIND(Reduce_scatter_block);
  FIND(Allgather);
  FIND(Alltoall);
  FIND(Gather);
  FIND(Scatter);
#undef FIND
  return library;
}

static const char* version(void) {
  static char text[8192]; /* The larger MPI_MAX_LIBRARY_VERSION_STRING. */
  int length;
  mpi.Get_library_version(text, &length);
  text[strcspn(text, ",\n")] = 0;
  return text;
}

static const char* load_mpich(const char* path) {
  open_mpi(path);
  world = 0x44000000;
  sum = 0x58000003;
  in_place = (void*)-1;
  ignore_status = (void*)1;
  for (int i = 0; i < kTypes; i++) types[i] = kTypeHandles[i].mpich;
  return version();
}

static const char* load_openmpi(const char* path) {
  void* library = open_mpi(path);
  world = (Handle)need_symbol(library, "ompi_mpi_comm_world");
  sum = (Handle)need_symbol(library, "ompi_mpi_op_sum");
  in_place = (void*)1;
  ignore_status = NULL;
  for (int i = 0; i < kTypes; i++) {
    if (kTypeHandles[i].openmpi) types[i] = (Handle)need_symbol(library, kTypeHandles[i].openmpi);
  }
  return version();
}

/* MPI's default error handler ends the job with a message of its own, so no result needs checking. */
static int join(int given_rank, int given_size, const char* token) {
  (void)given_rank;
  (void)token;
  mpi.Init(NULL, NULL);
  mpi.Comm_rank(world, &rank);
  mpi.Comm_size(world, &size);
  if (size != given_size) fail("MPI sees %d ranks, not %d: its mpirun and its library do not match", size, given_size);
  return rank;
}

static void call(const Call* c) {
  const void* send = c->in_place ? in_place : c->send;
  int count = (int)c->count;
  Handle type = types[c->type];
  switch (c->operation) {
    case kAllReduce:
      mpi.Allreduce(send, c->recv, count, type, sum, world);
      break;
    case kBroadcast:
      if (!c->in_place && rank == kRoot) memcpy(c->recv, c->send, c->bytes);
      mpi.Bcast(c->recv, count, type, kRoot, world);
      break;
    case kReduce:
      mpi.Reduce(rank == kRoot ? send : c->send, rank == kRoot ? c->recv : NULL, count, type, sum, kRoot, world);
      break;
    case kAllGather:
      mpi.Allgather(send, count, type, c->recv, count, type, world);
      break;
    case kReduceScatter:
      mpi.Reduce_scatter_block(send, c->recv, count, type, sum, world);
      break;
    case kAllToAll:
      mpi.Alltoall(send, count, type, c->recv, count, type, world);
      break;
    case kGather:
      mpi.Gather(send, count, type, c->recv, count, type, kRoot, world);
      break;
    case kScatter:
      mpi.Scatter(send, count, type, c->recv, count, type, kRoot, world);
      break;
    case kSendRecv:
      mpi.Sendrecv(send, count, type, (rank + 1) % size, 0, c->recv, count, type, (rank + size - 1) % size, 0, world,
                   ignore_status);
      break;
  }
}

static void leave(void) {
  if (size) mpi.Finalize();
}

const Library mpich_library = {load_mpich, join, call, leave};
const Library openmpi_library = {load_openmpi, join, call, leave};
