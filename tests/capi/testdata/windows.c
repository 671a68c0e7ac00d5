/* One-sided calls, suspension and checkpoints, through NCCL's names. */
#include <dlfcn.h>

#include "harness.h"

static void ringOfPuts(ncclComm_t comm, ncclWindow_t window, const int* memory, int value) {
  const int sent[2] = {value + rank, -1}, left = (rank + size - 1) % size;
  ncclWaitSignalDesc_t waits[] = {{2, left, 0, 0}, {1, rank, 0, 0}};
  OK(ncclGroupStart());
  OK(ncclPutSignal(sent, 1, ncclInt32, (rank + 1) % size, window, 4, 0, 0, 0, comm, NULL));
  OK(ncclSignal((rank + 1) % size, 0, 0, 0, comm, NULL));
  OK(ncclGroupEnd());
  OK(ncclSignal(rank, 0, 0, 0, comm, NULL));
  OK(ncclWaitSignal(2, waits, comm, NULL));
  CHECK(memory[0] == 0 && memory[1] == value + left && memory[2] == 0);
  checkNccl(comm);
}

static void putting(void) {
  ncclComm_t comm = joinNccl();
  ncclWindow_t window;
  void *memory, *found;
  OK(ncclMemAlloc(&memory, 4096));
  memset(memory, 0, 4096);
  OK(ncclCommWindowRegister(comm, memory, 4096, &window, NCCL_WIN_COLL_SYMMETRIC));
  OK(ncclWinGetUserPtr(comm, window, &found));
  CHECK(found == memory);
  FAILS(ncclPutSignal(memory, 2, ncclInt32, 0, window, 4092, 0, 0, 0, comm, NULL), ncclInvalidArgument, "outside");
  FAILS(ncclPutSignal(memory, 1, ncclInt32, 0, window, -4, 0, 0, 0, comm, NULL), ncclInvalidArgument, "outside");
  FAILS(ncclPutSignal(memory, 1, ncclInt32, 0, NULL, 0, 0, 0, 0, comm, NULL), ncclInvalidArgument,
        "window handle is NULL");
  FAILS(ncclSignal(0, 1, 0, 0, comm, NULL), ncclInvalidArgument, "sigIdx");
  FAILS(ncclWaitSignal(2, ((ncclWaitSignalDesc_t[]){{1, 0, 0, 0}, {0, 0, 0, 0}}), comm, NULL), ncclInvalidArgument,
        "opCnt");
  ringOfPuts(comm, window, memory, 100);
  OK(ncclCommWindowDeregister(comm, window));
  OK(ncclCommWindowDeregister(comm, NULL));
  FAILS(ncclCommWindowDeregister(comm, window), ncclInvalidArgument, "destroyed");
  OK(ncclCommDestroy(comm));
  OK(ncclMemFree(memory));
}

SCENARIO(putsReachTheirWindows) { runRanks(3, putting); }

static void waitForKilledRank(void) {
  ncclComm_t comm = joinNccl();
  hostBarrier();
  if (rank == 1) raise(SIGKILL);
  FAILS(ncclWaitSignal(1, (&(ncclWaitSignalDesc_t){1, 1, 0, 0}), comm, NULL), ncclRemoteError, "rank 1 (host");
  OK(ncclCommAbort(comm));
}

SCENARIO(aDeadPeerEndsAWaitForSignals) { runRanksWithVictim(2, 1, waitForKilledRank); }

static void prepareWithKilledRank(void) {
  ncclComm_t comm = joinNccl();
  ncclResult_t (*prepare)(void) = dlsym(RTLD_DEFAULT, "ncclCheckpointPrepare");
  hostBarrier();
  if (rank == 1) raise(SIGKILL);
  returns(__FILE__, __LINE__, "prepare", prepare(), ncclRemoteError, "rank 1 (host", lastNcclError);
  OK(ncclCommAbort(comm));
}

SCENARIO(aDeadPeerFailsACheckpoint) { runRanksWithVictim(3, 1, prepareWithKilledRank); }

SCENARIO(oneThreadRegistersAndSuspendsForSeveralRanks) {
  ncclComm_t comms[2];
  ncclWindow_t windows[2][2];
  int memory[2][2] = {{0}}, seven = 7;
  uint64_t value;
  OK(ncclCommInitAll(comms, 2, NULL));
  OK(ncclGroupStart());
  for (int i = 0; i < 4; i++)
    OK(ncclCommWindowRegister(comms[i / 2], &memory[i / 2][i % 2], 4, &windows[i / 2][i % 2], 0));
  for (int i = 0; i < 2; i++) OK(ncclCommSuspend(comms[i], NCCL_SUSPEND_MEM));
  OK(ncclGroupEnd());
  OK(ncclCommMemStats(comms[0], ncclStatGpuMemSuspended, &value));
  EQUAL(value, 1);
  FAILS(ncclSignal(1, 0, 0, 0, comms[0], NULL), ncclInvalidUsage, "suspended");
  FAILS(ncclCommSuspend(comms[0], NCCL_SUSPEND_MEM), ncclInvalidUsage, "suspended");
  OK(ncclGroupStart());
  for (int i = 0; i < 2; i++) OK(ncclCommResume(comms[i]));
  OK(ncclGroupEnd());
  OK(ncclCommMemStats(comms[0], ncclStatGpuMemSuspended, &value));
  EQUAL(value, 0);
  FAILS(ncclPutSignal(&seven, 1, ncclInt32, 1, windows[1][1], 0, 0, 0, 0, comms[0], NULL), ncclInvalidArgument,
        "not one of");
  OK(ncclPutSignal(&seven, 1, ncclInt32, 1, windows[0][1], 0, 0, 0, 0, comms[0], NULL));
  OK(ncclWaitSignal(1, (&(ncclWaitSignalDesc_t){1, 0, 0, 0}), comms[1], NULL));
  CHECK(memory[1][0] == 0 && memory[1][1] == 7);
  for (int i = 0; i < 2; i++) OK(ncclCommDestroy(comms[i]));
  FAILS(ncclCommWindowDeregister(comms[0], windows[0][0]), ncclInvalidArgument, "destroyed");
}

/* The offsets are NCCL's, whose structure is in a header that needs CUDA's. */
SCENARIO(propertiesSayWhatIsAbsent) {
  ncclComm_t comm;
  int (*query)(ncclComm_t, void*) = dlsym(RTLD_DEFAULT, "ncclCommQueryProperties");
  OK(ncclCommInitAll(&comm, 1, NULL));
  for (unsigned bytes = 40; bytes <= 152; bytes += 16) {
    unsigned words[40];
    memset(words, 0xff, sizeof words);
    words[0] = bytes;
    words[1] = 0;
    words[2] = 0xcafebeef;
    words[3] = 23007;
    EQUAL(query(comm, words), ncclSuccess);
    CHECK(words[4] == 0 && words[5] == 1 && words[8] == 0 && words[9] == 0 && words[bytes / 4] == ~0u);
    CHECK(bytes == 40 || (words[11] == 1 && words[12] == 0 && words[bytes / 4 - 1] == 0));
  }
  EQUAL(query(comm, (unsigned[14]){56}), ncclInvalidArgument);
  OK(ncclCommDestroy(comm));
}

static int sockets(void) {
  char path[64], target[64];
  int count = 0;
  for (int fd = 3; fd < 1024; fd++) {
    snprintf(path, sizeof path, "/proc/self/fd/%d", fd);
    count +=
        readlink(path, target, sizeof target) > 7 && (!memcmp(target, "socket:", 7) || !memcmp(target, "/memfd:", 7));
  }
  return count;
}

static int sharedMappings(void) {
  char line[512];
  int count = 0;
  FILE* maps = fopen("/proc/self/maps", "r");
  while (fgets(line, sizeof line, maps)) count += strchr(line, ' ')[4] == 's';
  fclose(maps);
  return count;
}

static void checkpointing(void) {
  ncclResult_t (*ncclPrepare)(void) = dlsym(RTLD_DEFAULT, "ncclCheckpointPrepare");
  ncclResult_t (*ncclRestore)(void) = dlsym(RTLD_DEFAULT, "ncclCheckpointRestore");
  ncclResult_t (*getVersions)(int*, int*) = dlsym(RTLD_DEFAULT, "ncclCheckpointGetVersion");
  int shim = 0, nccl = 0;
  CHECK(getVersions(&shim, &nccl) == ncclSuccess && shim == 100 && nccl == 23203);
  CHECK(getVersions(NULL, &nccl) == ncclInvalidArgument);
  const int mappings = sharedMappings();
  ncclComm_t comm = joinNccl(), half, other;
  ncclUniqueId unused;
  ncclWindow_t window;
  ncclRedOp_t twice;
  ncclResult_t error;
  int memory[3] = {0}, two = 2;
  void* registration;
  OK(ncclGetUniqueId(&unused));
  OK(ncclCommSplit(comm, rank % 2, 0, &half, NULL));
  OK(ncclCommWindowRegister(comm, memory, sizeof memory, &window, 0));
  OK(ncclCommRegister(comm, memory, sizeof memory, &registration));
  OK(ncclRedOpCreatePreMulSum(&twice, &two, ncclInt32, ncclScalarHostImmediate, half));
  FAILS(ncclRestore(), ncclInvalidUsage, "not been prepared");
  for (int round = 0; round < 5; round++) {
    CHECK(sockets() > 0 && sharedMappings() > mappings);
    OK(ncclPrepare());
    EQUAL(sockets(), 0);
    EQUAL(sharedMappings(), mappings);
    FAILS(ncclPrepare(), ncclInvalidUsage, "restore it first");
    FAILS(ncclAllReduce(&two, &two, 1, ncclInt32, ncclSum, comm, NULL), ncclInvalidUsage, "restore it first");
    FAILS(ncclGetUniqueId(&unused), ncclInvalidUsage, "restore it first");
    FAILS(ncclCommInitRank(&other, 1, unused, 0), ncclInvalidUsage, "restore it first");
    OK(ncclCommGetAsyncError(comm, &error));
    EQUAL(error, ncclSuccess);
    OK(ncclRestore());
    ringOfPuts(comm, window, memory, 100 * round);
    int value = rank;
    OK(ncclAllReduce(&value, &value, 1, ncclInt32, twice, half, NULL));
    EQUAL(value, rank % 2 ? 8 : 4);
  }
  OK(ncclCommDeregister(comm, registration));
  OK(ncclCommDestroy(half));
  OK(ncclCommDestroy(comm));
}

/* The "_" keeps it out of the list that TestScenarios runs, because it needs a Redis server. */
SCENARIO(_checkpoint) { runRanks(4, checkpointing); }
