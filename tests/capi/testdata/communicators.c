/* Every way to make a communicator, blocking or not. */
#include "harness.h"

static ncclResult_t stateOf(ncclComm_t comm) {
  ncclResult_t state;
  OK(ncclCommGetAsyncError(comm, &state));
  return state;
}

static ncclResult_t awaitResult(ncclComm_t comm) {
  while (stateOf(comm) == ncclInProgress) sleepFor(0.001);
  return stateOf(comm);
}

/* Checks which of the job's ranks a communicator has, and destroys it. */
static void expectRanks(ncclComm_t comm, int count, const int* want) {
  int got[8], own, ranks;
  OK(ncclCommCount(comm, &ranks));
  OK(ncclCommUserRank(comm, &own));
  EQUAL(ranks, count);
  EQUAL(want[own], rank);
  OK(ncclAllGather(&rank, got, 1, ncclInt32, comm, NULL));
  CHECK(memcmp(got, want, count * sizeof *got) == 0);
  OK(ncclCommDestroy(comm));
}

static void split(void) {
  ncclComm_t world = joinNccl(), part = world, second;
  OK(ncclCommSplit(world, rank == 1 ? NCCL_SPLIT_NOCOLOR : 5, -rank, &part, NULL));
  if (rank == 1) {
    CHECK(part == NULL);
  } else {
    expectRanks(part, 3, (int[]){3, 2, 0});
  }
  OK(ncclGroupStart());
  OK(ncclCommSplit(world, rank % 2, 0, &part, NULL));
  OK(ncclCommSplit(world, rank / 2, 0, &second, NULL));
  CHECK(part == NULL && second == NULL);
  OK(ncclGroupEnd());
  checkNccl(world);
  OK(ncclCommDestroy(world));
  expectRanks(part, 2, (int[]){rank % 2, rank % 2 + 2});
  expectRanks(second, 2, (int[]){rank / 2 * 2, rank / 2 * 2 + 1});
}

SCENARIO(splitsOutliveTheirParent) { runRanks(4, split); }

static void withoutBlocking(void) {
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  ncclComm_t comm, blocking = joinNccl(), *volatile child = calloc(1, sizeof *child);
  ncclUniqueId id = asNccl(shareId());
  if (rank == 1) awaitStep(1);
  EQUAL(ncclCommInitRankScalable(&comm, size, rank, 1, &id, &config), ncclInProgress);
  if (rank == 0) {
    EQUAL(stateOf(comm), ncclInProgress);
    FAILS(ncclBcast(&rank, 1, ncclInt32, 0, comm, NULL), ncclInvalidArgument, "not joined yet");
    shared->step = 1;
  }
  EQUAL(awaitResult(comm), ncclSuccess);
  checkNccl(comm);

  EQUAL(ncclCommSplit(comm, 0, -rank, child, NULL), ncclInProgress);
  EQUAL(awaitResult(comm), ncclSuccess);
  expectRanks(*child, 2, (int[]){1, 0});

  int value = 0;
  OK(ncclGroupStart());
  OK(ncclBcast(&value, 1, ncclInt32, 0, comm, NULL));
  FAILS(ncclBcast(&value, 1, ncclInt32, 0, blocking, NULL), ncclInvalidArgument, "nonblocking");
  FAILS(ncclGroupEnd(), ncclInvalidArgument, "nonblocking");
  hostBarrier();
  OK(ncclCommFinalize(comm));
  EQUAL(awaitResult(comm), ncclSuccess);
  OK(ncclCommDestroy(comm));
}

SCENARIO(nonblockingMode) { runRanks(2, withoutBlocking); }

SCENARIO(aNonblockingInitCanFailOrBeAborted) {
  setenv("NCCL_COMM_BLOCKING", "False", 1);
  ncclUniqueId id;
  ncclComm_t comm;
  OK(ncclGetUniqueId(&id));
  EQUAL(ncclCommInitRank(&comm, 2, id, 0), ncclInProgress);
  OK(ncclCommAbort(comm));

  setenv("GOCCL_INIT_TIMEOUT", "0.1", 1);
  OK(ncclGetUniqueId(&id));
  EQUAL(ncclCommInitRank(&comm, 2, id, 0), ncclInProgress);
  EQUAL(awaitResult(comm), ncclRemoteError);
  CONTAINS(ncclGetLastError(NULL), "rank 1 did not join");
  OK(ncclCommDestroy(comm));
}

/* Each release's structure ends at its last field's padding, which holds anything. */
SCENARIO(configsOfEveryRelease) {
  const struct {
    unsigned version;
    size_t size;
  } releases[] = {{21403, 24}, {21701, 40}, {21801, 48}, {22703, 72}, {22809, 80}, {23007, 96}, {29901, 200}};
  for (size_t i = 0; i < sizeof releases / sizeof *releases; i++) {
    ncclConfig_t start = NCCL_CONFIG_INITIALIZER, *config = malloc(200);
    memset(config, 0x77, 200);
    memcpy(config, &start, releases[i].size < 56 ? releases[i].size - 4 * (releases[i].size != 40) : 56);
    config->size = releases[i].size;
    config->version = releases[i].version;
    ncclUniqueId id;
    ncclComm_t comm;
    OK(ncclGetUniqueId(&id));
    OK(ncclCommInitRankConfig(&comm, 1, id, 0, config));
    OK(ncclCommDestroy(comm));
    config->maxCTAs = 0;
    if (releases[i].size >= 40) FAILS(ncclCommInitRankConfig(&comm, 1, id, 0, config), ncclInvalidArgument, "maxCTAs");
  }
}

static void recover(void) {
  ncclComm_t world = joinNccl(), smaller, larger;
  checkNccl(world);
  hostBarrier();
  if (rank == 0) raise(SIGKILL);
  int value = 1;
  FAILS(ncclAllReduce(&value, &value, 1, ncclInt32, ncclSum, world, NULL), ncclRemoteError, "rank 0");
  if (rank == 1) OK(ncclCommRevoke(world, NCCL_REVOKE_DEFAULT));
  FAILS(ncclCommShrink(world, &rank, 1, &smaller, NULL, 0), ncclInvalidArgument, "caller");
  ncclUniqueId* id = (ncclUniqueId*)&shared->id;
  if (rank == 3) { /* It comes back as a newcomer. */
    awaitStep(1);
    OK(ncclCommGrow(NULL, 3, id, 2, &larger, NULL));
  } else {
    OK(ncclCommShrink(world, (int[]){3, 0}, 2, &smaller, NULL, NCCL_SHRINK_ABORT));
    OK(ncclCommRevoke(smaller, NCCL_REVOKE_DEFAULT));
    EQUAL(stateOf(smaller), ncclSuccess);
    FAILS(ncclBcast(&value, 1, ncclInt32, 0, smaller, NULL), ncclInvalidUsage, "revoked");
    FAILS(ncclCommRevoke(smaller, 0), ncclInvalidArgument, "already");
    FAILS(ncclCommFinalize(smaller), ncclInvalidArgument, "revoked");
    if (rank == 2) {
      OK(ncclCommGetUniqueId(smaller, id));
      shared->step = 1;
    }
    OK(ncclCommGrow(smaller, 3, rank == 2 ? id : NULL, -1, &larger, NULL));
    OK(ncclCommDestroy(smaller));
  }
  expectRanks(larger, 3, (int[]){1, 2, 3});
  OK(ncclCommDestroy(world));
}

SCENARIO(shrinkWithoutRankZeroAndGrowAgain) { runRanksWithVictim(4, 0, recover); }

static void subgroup(void) {
  gocclComm world = joinGoccl(), part;
  if (rank == 1) {
    FAILS(gocclCommSubgroup(&part, world, (int[]){2, 0}, 2, NULL), gocclInvalidArgument, "not in the subgroup");
    FAILS(gocclCommSubgroup(&part, world, NULL, 2, NULL), gocclInvalidArgument, "NULL");
  } else {
    int value = rank, own;
    OK(gocclCommSubgroup(&part, world, (int[]){2, 0}, 2, NULL));
    OK(gocclCommRank(part, &own, NULL));
    gocclCall call = callOf(part, gocclBroadcast, ints(&value, 1), ints(&value, 1), 0);
    OK(gocclRun(&call, 1));
    EQUAL(10 * value + own, 20 + (rank == 0));
  }
  checkGoccl(world);
}

SCENARIO(aSubgroupNeedsOnlyItsRanks) { runRanks(3, subgroup); }
