/* libnccl.so.2: groups and communication. */
#include <stdlib.h>

#include "nccl_front.h"

enum { maxEvents = 64 };

static _Thread_local struct {
  NcclGroup open;
  Status firstFailure; /* The first failure in the open group. */
  struct {
    cudaEvent_t event;
    cudaStream_t stream;
  }* events; /* To record when its calls are enqueued. */
  int eventCount;
} thread;

NcclGroup* openGroup(void) { return &thread.open; }

ncclResult_t recordInGroup(Status status) {
  if (status == 0) return ncclSuccess;
  if (thread.open.depth > 0 && !thread.firstFailure) {
    thread.firstFailure =
        fail(codeOf(status), "the group was dropped, as a call in it failed\n  %s", messageOf(status));
  }
  return record(status);
}

NCCL_API(ncclResult_t, ncclGroupStart, void) {
  thread.open.depth++;
  return ncclSuccess;
}

NCCL_API(ncclResult_t, ncclGroupEnd, void) {
  if (thread.open.depth == 0) return record(fail(gocclInvalidUsage, "ncclGroupEnd: this thread has no open group"));
  thread.open.depth--;
  if (thread.open.depth > 0) return ncclSuccess;
  uint64_t group = thread.open.handle;
  Status firstFailure = thread.firstFailure;
  thread.open.handle = 0;
  thread.firstFailure = 0;
  Status status = group ? WITH_HANDLE(ncclGroupEnd(group, !firstFailure)) : 0;
  for (int i = 0; i < thread.eventCount && !status && !firstFailure; i++) {
    status = recordEvent(thread.events[i].event, thread.events[i].stream);
  }
  free(thread.events);
  thread.events = NULL;
  thread.eventCount = 0;
  if (firstFailure) freeStatus(status);
  return record(firstFailure ? firstFailure : status);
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
  NcclCall call = {handleOf(comm), kind, type, op, root, send, recv, count, stream, mayBeOnGPU(), 0, 0};
  return recordInGroup(WITH_HANDLE(ncclCall(&thread.open, &call)));
}

/* Returns the event that a configuration asks for. Its bounds on thread blocks do not apply to goccl's kernels. */
static Status readConfig(const ncclCollConfig_t* config, cudaEvent_t* event) {
  if (config->size < offsetof(ncclCollConfig_t, CTAPolicy) || config->magic != NCCL_API_MAGIC) {
    return fail(gocclInvalidArgument, "the ncclCollConfig_t was not initialized with NCCL_COLLCONFIG_INITIALIZER");
  }
  if (config->algSelection && *config->algSelection && config->forceAlgSelection) {
    return fail(gocclInvalidArgument, "one call cannot force \"%s\"; set NCCL_ALGO", config->algSelection);
  }
  *event = config->size >= sizeof *config ? config->launchCompletionEvent : NULL;
  if (*event && thread.open.depth > 0 && !thread.events) thread.events = calloc(maxEvents, sizeof *thread.events);
  if (*event && thread.open.depth > 0 && (!thread.events || thread.eventCount == maxEvents)) {
    return fail(gocclInvalidUsage, "a group can have %d launch completion events", maxEvents);
  }
  return 0;
}

/* Records a call's launch completion event, now or at the end of the group. The event comes after the whole call,
 * and not just after its launch. */
static ncclResult_t signalLaunch(cudaEvent_t event, cudaStream_t stream) {
  if (!event) return ncclSuccess;
  if (thread.open.depth == 0) return record(recordEvent(event, stream));
  thread.events[thread.eventCount].event = event;
  thread.events[thread.eventCount].stream = stream;
  thread.eventCount++;
  return ncclSuccess;
}

/* Defines a collective, and its form that takes a configuration. The parameters after count and type follow. */
#define COLLECTIVE(name, kind, op, root, ...)                                                                        \
  NCCL_API(ncclResult_t, name, const void* send, void* recv, size_t count, ncclDataType_t type, __VA_ARGS__,         \
           cudaStream_t stream) {                                                                                    \
    return submit(kind, send, recv, count, type, op, root, comm, stream);                                            \
  }                                                                                                                  \
  NCCL_API(ncclResult_t, name##Config, const void* send, void* recv, size_t count, ncclDataType_t type, __VA_ARGS__, \
           cudaStream_t stream, const ncclCollConfig_t* config) {                                                    \
    cudaEvent_t event = NULL;                                                                                        \
    ncclResult_t result = recordInGroup(config ? readConfig(config, &event) : 0);                                    \
    if (result == ncclSuccess) result = submit(kind, send, recv, count, type, op, root, comm, stream);               \
    return result == ncclSuccess ? signalLaunch(event, stream) : result;                                             \
  }

COLLECTIVE(ncclAllReduce, gocclAllReduce, op, 0, ncclRedOp_t op, ncclComm_t comm)
COLLECTIVE(ncclReduce, gocclReduce, op, root, ncclRedOp_t op, int root, ncclComm_t comm)
COLLECTIVE(ncclReduceScatter, gocclReduceScatter, op, 0, ncclRedOp_t op, ncclComm_t comm)
COLLECTIVE(ncclBroadcast, gocclBroadcast, ncclSum, root, int root, ncclComm_t comm)
COLLECTIVE(ncclAllGather, gocclAllGather, ncclSum, 0, ncclComm_t comm)
COLLECTIVE(ncclAlltoAll, gocclAllToAll, ncclSum, 0, ncclComm_t comm)
COLLECTIVE(ncclGather, gocclGather, ncclSum, root, int root, ncclComm_t comm)
COLLECTIVE(ncclScatter, gocclScatter, ncclSum, root, int root, ncclComm_t comm)

NCCL_API(ncclResult_t, ncclBcast, void* buffer, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
         cudaStream_t stream) {
  return submit(gocclBroadcast, buffer, buffer, count, type, ncclSum, root, comm, stream);
}

NCCL_API(ncclResult_t, ncclSend, const void* send, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
         cudaStream_t stream) {
  return submit(gocclSend, send, NULL, count, type, ncclSum, peer, comm, stream);
}

NCCL_API(ncclResult_t, ncclRecv, void* recv, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
         cudaStream_t stream) {
  return submit(gocclRecv, NULL, recv, count, type, ncclSum, peer, comm, stream);
}
