/* libnccl.so.2: making, querying and ending communicators. */
#include "nccl_front.h"

NCCL_API(ncclResult_t, ncclGetUniqueId, ncclUniqueId* id) { return record(WITH_CORE(getUniqueId((gocclUniqueId*)id))); }

static Status prepare(NcclCommRequest* request, ncclComm_t* comm, ncclComm_t parent, ncclConfig_t* config) {
  if (!comm) return isNull("the pointer for the communicator");
  *comm = NULL;
  *request = (NcclCommRequest){openGroup(), (gocclComm*)comm, handleOf(parent), config, currentDevice()};
  return 0;
}

static Status initRank(ncclComm_t* comm, int size, const ncclUniqueId* id, int rank, ncclConfig_t* config) {
  NcclCommRequest request;
  Status status = prepare(&request, comm, NULL, config);
  if (!status && !id) status = isNull("the unique id");
  return status ? status : WITH_CORE(ncclInit(&request, (gocclUniqueId*)id, rank, size));
}

NCCL_API(ncclResult_t, ncclCommInitRank, ncclComm_t* comm, int size, ncclUniqueId id, int rank) {
  return recordInGroup(initRank(comm, size, &id, rank, NULL));
}

NCCL_API(ncclResult_t, ncclCommInitRankConfig, ncclComm_t* comm, int size, ncclUniqueId id, int rank,
         ncclConfig_t* config) {
  return recordInGroup(initRank(comm, size, &id, rank, config));
}

/* The first id alone is used. */
NCCL_API(ncclResult_t, ncclCommInitRankScalable, ncclComm_t* comm, int size, int rank, int idCount, ncclUniqueId* ids,
         ncclConfig_t* config) {
  if (idCount < 1 || idCount > size) {
    return recordInGroup(fail(gocclInvalidArgument, "%d ranks cannot have %d unique ids", size, idCount));
  }
  return recordInGroup(initRank(comm, size, ids, rank, config));
}

NCCL_API(ncclResult_t, ncclCommSplit, ncclComm_t parent, int color, int key, ncclComm_t* comm, ncclConfig_t* config) {
  NcclCommRequest request;
  Status status = prepare(&request, comm, parent, config);
  return recordInGroup(status ? status : WITH_HANDLE(ncclSplit(&request, color, key)));
}

NCCL_API(ncclResult_t, ncclCommShrink, ncclComm_t parent, int* excluded, int count, ncclComm_t* comm,
         ncclConfig_t* config, int flags) {
  NcclCommRequest request;
  Status status = prepare(&request, comm, parent, config);
  if (!status && flags & ~NCCL_SHRINK_ABORT) status = fail(gocclInvalidArgument, "%d is not a shrink's flags", flags);
  return recordInGroup(status ? status : WITH_HANDLE(ncclShrink(&request, excluded, count, flags)));
}

NCCL_API(ncclResult_t, ncclCommGetUniqueId, ncclComm_t comm, ncclUniqueId* id) {
  Status status = WITH_HANDLE(commRank(handleOf(comm), NULL, NULL));
  return record(status ? status : WITH_CORE(getUniqueIdAt((gocclUniqueId*)id, NULL, NULL)));
}

NCCL_API(ncclResult_t, ncclCommGrow, ncclComm_t parent, int size, const ncclUniqueId* id, int rank, ncclComm_t* comm,
         ncclConfig_t* config) {
  if (!parent) return recordInGroup(initRank(comm, size, id, rank, config));
  NcclCommRequest request;
  Status status = prepare(&request, comm, parent, config);
  if (!status && rank != -1) status = fail(gocclInvalidArgument, "a rank keeps its number: pass -1, not %d", rank);
  return recordInGroup(status ? status : WITH_HANDLE(ncclGrow(&request, (gocclUniqueId*)id, size)));
}

NCCL_API(ncclResult_t, ncclCommRevoke, ncclComm_t comm, int flags) {
  if (!comm) return ncclSuccess;
  if (flags) return recordInGroup(fail(gocclInvalidArgument, "ncclCommRevoke takes no flags, and was given %d", flags));
  return recordInGroup(WITH_HANDLE(ncclRevoke(handleOf(comm))));
}

NCCL_API(ncclResult_t, ncclCommAbort, ncclComm_t comm) {
  if (!comm) return ncclSuccess;
  Status status = WITH_HANDLE(ncclAbort(handleOf(comm)));
  if (!status) freeStatus(WITH_HANDLE(commDestroy(handleOf(comm)))); /* How it ends no longer matters. */
  return record(status);
}

/* A communicator takes the GPU of its first CUDA call, so the devices serve only ncclCommCuDevice. */
NCCL_API(ncclResult_t, ncclCommInitAll, ncclComm_t* comms, int size, const int* devices) {
  if (!comms) return recordInGroup(isNull("the array for the communicators"));
  if (size < 1) return recordInGroup(fail(gocclInvalidArgument, "a communicator cannot have %d ranks", size));
  for (int rank = 0; rank < size; rank++) comms[rank] = NULL;
  for (int rank = 0; devices && rank < size; rank++) {
    if (devices[rank] < 0) return recordInGroup(fail(gocclInvalidArgument, "%d is not a device", devices[rank]));
  }
  ncclUniqueId id;
  Status status = WITH_CORE(getUniqueIdAt((gocclUniqueId*)&id, NULL, NULL));
  if (status) return recordInGroup(status);
  pncclGroupStart();
  ncclResult_t result = ncclSuccess;
  for (int rank = 0; rank < size && result == ncclSuccess; rank++) {
    NcclCommRequest request = {openGroup(), (gocclComm*)&comms[rank], 0, NULL, devices ? devices[rank] : rank};
    result = recordInGroup(WITH_CORE(ncclInit(&request, (gocclUniqueId*)&id, rank, size)));
  }
  ncclResult_t ended = pncclGroupEnd();
  if (result == ncclSuccess) result = ended;
  for (int rank = 0; rank < size && result != ncclSuccess && result != ncclInProgress; rank++) {
    pncclCommAbort(comms[rank]);
    comms[rank] = NULL;
  }
  return result;
}

NCCL_API(ncclResult_t, ncclCommFinalize, ncclComm_t comm) {
  return comm ? recordInGroup(WITH_HANDLE(ncclEnd(openGroup(), handleOf(comm), 0))) : ncclSuccess;
}

NCCL_API(ncclResult_t, ncclCommDestroy, ncclComm_t comm) {
  return comm ? recordInGroup(WITH_HANDLE(ncclEnd(openGroup(), handleOf(comm), 1))) : ncclSuccess;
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

NCCL_API(ncclResult_t, ncclCommCuDevice, const ncclComm_t comm, int* device) {
  return record(device ? WITH_HANDLE(ncclDevice(handleOf(comm), device)) : isNull("the pointer for the device"));
}

NCCL_API(ncclResult_t, ncclCommRegister, const ncclComm_t comm, void* buffer, size_t size, void** handle) {
  if (handle) *handle = NULL;
  return record(WITH_HANDLE(commRegister(handleOf(comm), buffer, size, (gocclRegistration*)handle)));
}

NCCL_API(ncclResult_t, ncclCommDeregister, const ncclComm_t comm, void* handle) {
  return record(WITH_HANDLE(commDeregister(handleOf(comm), (gocclRegistration)handle)));
}
