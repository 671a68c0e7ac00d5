/* libnccl.so.2: windows, one-sided calls, and what a communicator says that it can do. */
#include <string.h>

#include "nccl_front.h"

static gocclWindow windowOf(ncclWindow_t window) { return (gocclWindow)(uintptr_t)window; }

/* The flags are hints, for kernels that goccl does not have. */
NCCL_API(ncclResult_t, ncclCommWindowRegister, ncclComm_t comm, void* buffer, size_t size, ncclWindow_t* window,
         int flags) {
  if (!window) return recordInGroup(isNull("the pointer for the window"));
  *window = NULL;
  if (!buffer && size > 0) return recordInGroup(isNull("the buffer"));
  if (flags & ~(NCCL_WIN_COLL_SYMMETRIC | NCCL_WIN_STRICT_ORDERING)) {
    return recordInGroup(fail(gocclInvalidArgument, "goccl has no window with the flags %#x", flags));
  }
  return recordInGroup(
      WITH_HANDLE(ncclWindowRegister(openGroup(), handleOf(comm), buffer, size, (gocclWindow*)window)));
}

NCCL_API(ncclResult_t, ncclCommWindowDeregister, ncclComm_t comm, ncclWindow_t window) {
  if (!comm) return record(isNull("the communicator"));
  return window ? record(WITH_HANDLE(windowDeregister(handleOf(comm), windowOf(window)))) : ncclSuccess;
}

NCCL_API(ncclResult_t, ncclWinGetUserPtr, ncclComm_t comm, ncclWindow_t window, void** address) {
  if (!comm || !address) return record(isNull(comm ? "the pointer for the address" : "the communicator"));
  return record(WITH_HANDLE(windowAddress(handleOf(comm), windowOf(window), address)));
}

static ncclResult_t submit(NcclCall call, int index, int context, unsigned flags) {
  if (index || context || flags) {
    return recordInGroup(
        fail(gocclInvalidArgument, "sigIdx, ctx and flags must be 0, not %d, %d and %u", index, context, flags));
  }
  call.driverIsLoaded = mayBeOnGPU();
  return recordInGroup(WITH_HANDLE(ncclCall(openGroup(), &call)));
}

NCCL_API(ncclResult_t, ncclPutSignal, const void* send, size_t count, ncclDataType_t type, int peer,
         ncclWindow_t window, size_t offset, int index, int context, unsigned flags, ncclComm_t comm,
         cudaStream_t stream) {
  const NcclCall call = {.comm = handleOf(comm),
                         .kind = gocclPutSignal,
                         .type = type,
                         .root = peer,
                         .send = send,
                         .count = count,
                         .stream = stream,
                         .window = windowOf(window),
                         .offset = offset};
  return submit(call, index, context, flags);
}

NCCL_API(ncclResult_t, ncclSignal, int peer, int index, int context, unsigned flags, ncclComm_t comm,
         cudaStream_t stream) {
  return submit((NcclCall){.comm = handleOf(comm), .kind = gocclSignal, .root = peer, .stream = stream}, index, context,
                flags);
}

static ncclResult_t waitFor(const ncclWaitSignalDesc_t* d, ncclComm_t comm, cudaStream_t stream) {
  if (d->opCnt < 1) return recordInGroup(fail(gocclInvalidArgument, "opCnt is %d; it must be positive", d->opCnt));
  const NcclCall call = {
      .comm = handleOf(comm), .kind = gocclWaitSignal, .root = d->peer, .count = d->opCnt, .stream = stream};
  return submit(call, d->sigIdx, d->ctx, 0);
}

NCCL_API(ncclResult_t, ncclWaitSignal, int count, ncclWaitSignalDesc_t* descriptors, ncclComm_t comm,
         cudaStream_t stream) {
  if (count < 1 || !descriptors) {
    return recordInGroup(
        fail(gocclInvalidArgument, "the list of signals is NULL, or its length, %d, is not positive", count));
  }
  if (count == 1) return waitFor(descriptors, comm, stream);
  ncclResult_t result = pncclGroupStart();
  for (int i = 0; i < count && result == ncclSuccess; i++) result = waitFor(&descriptors[i], comm, stream);
  const ncclResult_t ended = pncclGroupEnd();
  return result == ncclSuccess ? ended : result;
}

/* The structure begins with the same fields in every release, and 0 means that a feature is absent. The device API
 * is reported as absent, because goccl refuses its layout in every release that has this function. */
NCCL_API(ncclResult_t, ncclCommQueryProperties, ncclComm_t comm, ncclCommProperties_t* out) {
  enum { longest = 4096 };
  if (!out) return record(isNull("the pointer for the properties"));
  if (out->magic != NCCL_API_MAGIC || out->size < offsetof(ncclCommProperties_t, nLsaTeams) || out->size > longest) {
    return record(
        fail(gocclInvalidArgument, "the properties were not initialized with NCCL_COMM_PROPERTIES_INITIALIZER"));
  }
  ncclCommProperties_t known = {out->size, out->magic, out->version, .nvmlDev = -1, .hostRmaSupport = true};
  int teamSize = 1;
  Status status = WITH_HANDLE(commRank(handleOf(comm), &known.rank, &known.nRanks));
  if (!status) status = WITH_HANDLE(ncclDevice(handleOf(comm), &known.cudaDev));
  if (!status) status = WITH_HANDLE(commTeam(handleOf(comm), NULL, &teamSize));
  if (status) return record(status);
  known.nLsaTeams = known.nRanks / teamSize;
  memset(out, 0, known.size);
  memcpy(out, &known, known.size < sizeof known ? known.size : sizeof known);
  return ncclSuccess;
}
