/* libnccl.so.2: groups, communicators and communication. */
#include "nccl_front.h"

static _Thread_local struct {
  NcclGroup open;
  Status poison; /* The first failure in the open group. */
} thread;

static gocclComm handleOf(ncclComm_t comm) { return (gocclComm)(uintptr_t)comm; }

static Status isNull(const char* what) { return fail(gocclInvalidArgument, "%s is NULL", what); }

ncclResult_t recordInGroup(Status status) {
  if (status == 0) return ncclSuccess;
  if (thread.open.depth > 0 && !thread.poison) {
    thread.poison = fail(codeOf(status), "the group was dropped, as a call in it failed\n  %s", messageOf(status));
  }
  return record(status);
}

NCCL_API(ncclResult_t, ncclGroupStart, void) {
  thread.open.depth++;
  return ncclSuccess;
}

NCCL_API(ncclResult_t, ncclGroupEnd, void) {
  if (thread.open.depth == 0) return record(fail(gocclInvalidUsage, "ncclGroupEnd: this thread has no open group"));
  if (--thread.open.depth > 0) return ncclSuccess;
  uint64_t group = thread.open.handle;
  Status poison = thread.poison;
  thread.open.handle = thread.poison = 0;
  Status status = group ? WITH_HANDLE(ncclGroupEnd(group, !poison)) : 0;
  if (poison) freeStatus(status);
  return record(poison ? poison : status);
}

NCCL_API(ncclResult_t, ncclGetUniqueId, ncclUniqueId* id) { return record(WITH_CORE(getUniqueId((gocclUniqueId*)id))); }

static Status initRank(ncclComm_t* comm, int size, ncclUniqueId* id, int rank, const ncclConfig_t* config) {
  if (!comm) return isNull("the pointer for the communicator");
  *comm = NULL;
  const char* name = NULL;
  if (config) {
    if (config->size < offsetof(ncclConfig_t, blocking) + sizeof(int) || config->magic != NCCL_API_MAGIC) {
      return fail(gocclInvalidArgument, "the ncclConfig_t was not initialized with NCCL_CONFIG_INITIALIZER");
    }
    if (config->blocking != NCCL_CONFIG_UNDEF_INT && config->blocking != 0 && config->blocking != 1) {
      return fail(gocclInvalidArgument, "the ncclConfig_t has blocking = %d; it must be 0 or 1", config->blocking);
    }
    if (config->size >= offsetof(ncclConfig_t, commName) + sizeof name) name = config->commName;
  }
  return WITH_CORE(ncclInit(&thread.open, (gocclComm*)comm, (gocclUniqueId*)id, rank, size, (char*)name));
}

NCCL_API(ncclResult_t, ncclCommInitRank, ncclComm_t* comm, int size, ncclUniqueId id, int rank) {
  return recordInGroup(initRank(comm, size, &id, rank, NULL));
}

NCCL_API(ncclResult_t, ncclCommInitRankConfig, ncclComm_t* comm, int size, ncclUniqueId id, int rank,
         ncclConfig_t* config) {
  return recordInGroup(initRank(comm, size, &id, rank, config));
}

NCCL_API(ncclResult_t, ncclCommAbort, ncclComm_t comm) {
  if (!comm) return ncclSuccess;
  Status status = WITH_HANDLE(commAbort(handleOf(comm)));
  if (!status) freeStatus(WITH_HANDLE(commDestroy(handleOf(comm)))); /* How it ends no longer matters. */
  return record(status);
}

/* A communicator takes the GPU of its first CUDA call, so the devices are only checked. */
NCCL_API(ncclResult_t, ncclCommInitAll, ncclComm_t* comms, int size, const int* devices) {
  if (!comms) return recordInGroup(isNull("the array for the communicators"));
  if (size < 1) return recordInGroup(fail(gocclInvalidArgument, "a communicator cannot have %d ranks", size));
  for (int rank = 0; rank < size; rank++) comms[rank] = NULL;
  for (int rank = 0; devices && rank < size; rank++) {
    if (devices[rank] < 0) return recordInGroup(fail(gocclInvalidArgument, "%d is not a device", devices[rank]));
  }
  ncclUniqueId id;
  Status status = WITH_CORE(getUniqueId((gocclUniqueId*)&id));
  if (status) return recordInGroup(status);
  pncclGroupStart();
  ncclResult_t result = ncclSuccess;
  for (int rank = 0; rank < size && result == ncclSuccess; rank++) {
    result = pncclCommInitRank(&comms[rank], size, id, rank);
  }
  ncclResult_t ended = pncclGroupEnd();
  if (result == ncclSuccess) result = ended;
  for (int rank = 0; rank < size && result != ncclSuccess; rank++) {
    pncclCommAbort(comms[rank]);
    comms[rank] = NULL;
  }
  return result;
}

NCCL_API(ncclResult_t, ncclCommFinalize, ncclComm_t comm) {
  return comm ? recordInGroup(WITH_HANDLE(ncclEnd(&thread.open, handleOf(comm), 0))) : ncclSuccess;
}

NCCL_API(ncclResult_t, ncclCommDestroy, ncclComm_t comm) {
  return comm ? recordInGroup(WITH_HANDLE(ncclEnd(&thread.open, handleOf(comm), 1))) : ncclSuccess;
}

NCCL_API(ncclResult_t, ncclCommCount, const ncclComm_t comm, int* size) {
  return record(size ? WITH_HANDLE(commRank(handleOf(comm), NULL, size)) : isNull("the pointer for the count"));
}

NCCL_API(ncclResult_t, ncclCommUserRank, const ncclComm_t comm, int* rank) {
  return record(rank ? WITH_HANDLE(commRank(handleOf(comm), rank, NULL)) : isNull("the pointer for the rank"));
}

NCCL_API(ncclResult_t, ncclCommGetAsyncError, ncclComm_t comm, ncclResult_t* error) {
  if (!error) return record(isNull("the pointer for the error"));
  int valid = 0;
  ncclResult_t result = record(WITH_HANDLE(commError(handleOf(comm), &valid)));
  if (!valid) return result;
  *error = result;
  return ncclSuccess;
}

NCCL_API(ncclResult_t, ncclRedOpCreatePreMulSum, ncclRedOp_t* op, void* scalar, ncclDataType_t type,
         ncclScalarResidence_t residence, ncclComm_t comm) {
  if (!op || !scalar) return record(isNull(op ? "the scalar" : "the pointer for the operator"));
  if (residence != ncclScalarDevice && residence != ncclScalarHostImmediate) {
    return record(fail(gocclInvalidArgument, "%d is not a scalar's residence", (int)residence));
  }
  return record(WITH_HANDLE(ncclOpCreate(handleOf(comm), (int*)op, scalar, type, residence == ncclScalarDevice)));
}

NCCL_API(ncclResult_t, ncclRedOpDestroy, ncclRedOp_t op, ncclComm_t comm) {
  return record(WITH_HANDLE(ncclOpDestroy(handleOf(comm), op)));
}

static inline ncclResult_t submit(gocclKind kind, const void* send, void* recv, size_t count, ncclDataType_t type,
                                  ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream) {
  NcclCall call = {handleOf(comm), kind, type, op, root, send, recv, count, stream, driverIsLoaded()};
  return recordInGroup(WITH_HANDLE(ncclCall(&thread.open, &call)));
}

NCCL_API(ncclResult_t, ncclAllReduce, const void* send, void* recv, size_t count, ncclDataType_t type, ncclRedOp_t op,
         ncclComm_t comm, cudaStream_t stream) {
  return submit(gocclAllReduce, send, recv, count, type, op, 0, comm, stream);
}

NCCL_API(ncclResult_t, ncclReduce, const void* send, void* recv, size_t count, ncclDataType_t type, ncclRedOp_t op,
         int root, ncclComm_t comm, cudaStream_t stream) {
  return submit(gocclReduce, send, recv, count, type, op, root, comm, stream);
}

NCCL_API(ncclResult_t, ncclReduceScatter, const void* send, void* recv, size_t count, ncclDataType_t type,
         ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return submit(gocclReduceScatter, send, recv, count, type, op, 0, comm, stream);
}

NCCL_API(ncclResult_t, ncclBroadcast, const void* send, void* recv, size_t count, ncclDataType_t type, int root,
         ncclComm_t comm, cudaStream_t stream) {
  return submit(gocclBroadcast, send, recv, count, type, ncclSum, root, comm, stream);
}

NCCL_API(ncclResult_t, ncclBcast, void* buffer, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
         cudaStream_t stream) {
  return submit(gocclBroadcast, buffer, buffer, count, type, ncclSum, root, comm, stream);
}

NCCL_API(ncclResult_t, ncclAllGather, const void* send, void* recv, size_t count, ncclDataType_t type, ncclComm_t comm,
         cudaStream_t stream) {
  return submit(gocclAllGather, send, recv, count, type, ncclSum, 0, comm, stream);
}

NCCL_API(ncclResult_t, ncclAlltoAll, const void* send, void* recv, size_t count, ncclDataType_t type, ncclComm_t comm,
         cudaStream_t stream) {
  return submit(gocclAllToAll, send, recv, count, type, ncclSum, 0, comm, stream);
}

NCCL_API(ncclResult_t, ncclGather, const void* send, void* recv, size_t count, ncclDataType_t type, int root,
         ncclComm_t comm, cudaStream_t stream) {
  return submit(gocclGather, send, recv, count, type, ncclSum, root, comm, stream);
}

NCCL_API(ncclResult_t, ncclScatter, const void* send, void* recv, size_t count, ncclDataType_t type, int root,
         ncclComm_t comm, cudaStream_t stream) {
  return submit(gocclScatter, send, recv, count, type, ncclSum, root, comm, stream);
}

NCCL_API(ncclResult_t, ncclSend, const void* send, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
         cudaStream_t stream) {
  return submit(gocclSend, send, NULL, count, type, ncclSum, peer, comm, stream);
}

NCCL_API(ncclResult_t, ncclRecv, void* recv, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
         cudaStream_t stream) {
  return submit(gocclRecv, NULL, recv, count, type, ncclSum, peer, comm, stream);
}
