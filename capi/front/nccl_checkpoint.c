/* libnccl.so.2: suspending a communicator, and checkpointing a process. */
#include "nccl_front.h"

static gocclInterrupt noInterrupt;

NCCL_API(ncclResult_t, ncclCommSuspend, ncclComm_t comm, int flags) {
  if (flags & ~NCCL_SUSPEND_MEM)
    return recordInGroup(fail(gocclInvalidArgument, "%d is not a suspension's flags", flags));
  if (!flags) return recordInGroup(WITH_HANDLE(commRank(handleOf(comm), NULL, NULL))); /* It asks for nothing. */
  return recordInGroup(WITH_HANDLE(commSuspendOrResume(openGroup(), handleOf(comm), 0, &noInterrupt)));
}

NCCL_API(ncclResult_t, ncclCommResume, ncclComm_t comm) {
  return recordInGroup(WITH_HANDLE(commSuspendOrResume(openGroup(), handleOf(comm), 1, &noInterrupt)));
}

NCCL_API(ncclResult_t, ncclCommMemStats, ncclComm_t comm, ncclCommMemStat_t stat, uint64_t* value) {
  if (!value) return record(isNull("the pointer for the value"));
  if ((unsigned)stat > ncclStatGpuMemTotal)
    return record(fail(gocclInvalidArgument, "%d is not a statistic", (int)stat));
  uint64_t bytes;
  int suspended;
  Status status = WITH_HANDLE(commMemory(handleOf(comm), &bytes, &suspended));
  if (!status)
    *value = stat == ncclStatGpuMemSuspended ? (uint64_t)suspended : stat == ncclStatGpuMemPersist ? 0 : bytes;
  return record(status);
}

static ncclResult_t checkpoint(int restore) {
  if (openGroup()->depth > 0) return record(fail(gocclInvalidUsage, "a checkpoint cannot be part of a group"));
  return record(WITH_CORE(checkpoint(restore, &noInterrupt)));
}

ncclResult_t ncclCheckpointPrepare(void) { return checkpoint(0); }

ncclResult_t ncclCheckpointRestore(void) { return checkpoint(1); }

ncclResult_t ncclCheckpointGetVersion(int* checkpointVersion, int* ncclVersion) {
  enum { shimVersion = 100 }; /* The release of NVIDIA's whose interface this is. */
  if (!checkpointVersion) return record(isNull("the pointer for the version"));
  *checkpointVersion = shimVersion;
  return pncclGetVersion(ncclVersion);
}
