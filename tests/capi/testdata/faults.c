/* Ranks that disagree, die or are late, and callers that stop waiting. */
#include <pthread.h>

#include "harness.h"

static void disagree(void) {
  int data[8] = {0};
  gocclCall call = callOf(joinGoccl(), gocclAllReduce, ints(data, rank ? 8 : 4), ints(data, rank ? 8 : 4), 0);
  FAILS(gocclRun(&call, 1), gocclMismatch, "rank 0: AllReduce(count=4");
  CONTAINS(gocclLastError(), "rank 1: AllReduce(count=8");
  FAILS(gocclCommError(call.comm), gocclMismatch, "disagree");
  OK(gocclCommDestroy(call.comm));

  ncclComm_t comm = joinNccl();
  ncclResult_t state;
  FAILS(ncclAllReduce(data, data, rank ? 4 : 0, ncclInt32, ncclSum, comm, NULL), ncclInvalidUsage, "count=0");
  CONTAINS(ncclGetLastError(comm), "count=4");
  OK(ncclCommGetAsyncError(comm, &state));
  EQUAL(state, ncclInvalidUsage);
  OK(ncclCommAbort(comm));
}

SCENARIO(mismatchShowsBothCalls) { runRanks(2, disagree); }

/* Neither call needs anything from the other rank, so both return before the mismatch is found. By the time the
 * second rank destroys its communicator, that has learned of the failure but has not reported it. */
static void eachIsTheRoot(void) {
  int data[4] = {0};
  ncclComm_t comm = joinNccl();
  OK(ncclBcast(data, 4, ncclInt32, rank, comm, NULL));
  hostBarrier();
  if (rank == 1) hostBarrier();
  FAILS(ncclCommDestroy(comm), ncclInvalidUsage, "root=1");
  if (rank == 0) hostBarrier();
}

SCENARIO(destroyReportsAnUnreportedFailure) { runRanks(2, eachIsTheRoot); }

static void waitForEachOther(void) {
  int data[4] = {0};
  setenv("GOCCL_TIMEOUT", "1", 1);
  ncclComm_t comms[2];
  for (int i = 0; i < 2; i++) comms[i] = joinNccl();
  CHECK(ncclAllReduce(data, data, 4, ncclInt32, ncclSum, comms[rank], NULL) != ncclSuccess);
  CONTAINS(lastNcclError(), "in a cycle");
  CONTAINS(lastNcclError(), "in the same order");
  hostBarrier();
  for (int i = 0; i < 2; i++) OK(ncclCommAbort(comms[i]));
}

SCENARIO(oppositeOrdersAreACycle) { runRanks(2, waitForEachOther); }

static int victim;
static bool leavesChild;

static void outliveSurvivors(void) { awaitStep(size - 1); }

static void loseRank(void) {
  gocclComm comm = joinGoccl();
  ncclComm_t nccl = joinNccl();
  checkGoccl(comm);
  checkNccl(nccl);
  hostBarrier();
  if (rank == victim) {
    if (leavesChild) startChild(outliveSurvivors);
    sleepFor(0.1);
    shared->faultTime = now();
    kill(getpid(), SIGKILL);
  }
  char name[32];
  snprintf(name, sizeof name, "rank %d", victim);
  int value = 1;
  gocclCall call = callOf(comm, gocclAllReduce, ints(&value, 1), ints(&value, 1), 0);
  FAILS(gocclRun(&call, 1), gocclRankLost, name);
  FAILS(ncclAllReduce(&value, &value, 1, ncclInt32, ncclSum, nccl, NULL), ncclRemoteError, name);
  CHECK(now() - shared->faultTime < 1);
  shared->step++;
  OK(gocclCommDestroy(comm));
  OK(ncclCommAbort(nccl));
}

SCENARIO(killedRankIsNamed) {
  for (victim = 0; victim < 3; victim += 2) runRanksWithVictim(3, victim, loseRank);
}

SCENARIO(killedRankIsNamedThoughItsChildLives) {
  leavesChild = true;
  for (victim = 0; victim < 3; victim += 2) runRanksWithVictim(3, victim, loseRank);
}

static gocclComm waitingGoccl;
static ncclComm_t waitingNccl;

static void* abortSoon(void* unused) {
  while (!waitingGoccl && !__atomic_load_n(&waitingNccl, __ATOMIC_ACQUIRE)) sleepFor(0.001);
  sleepFor(0.2);
  shared->faultTime = now();
  if (waitingGoccl) OK(gocclCommAbort(waitingGoccl));
  OK(ncclCommAbort(waitingNccl));
  return unused;
}

static pthread_t startAborter(void) {
  pthread_t aborter;
  pthread_create(&aborter, NULL, abortSoon, NULL);
  return aborter;
}

static void checkPrompt(pthread_t aborter) {
  pthread_join(aborter, NULL);
  CHECK(now() - shared->faultTime < 1);
  shared->step = 1;
}

static void abortGoccl(void) {
  waitingGoccl = joinGoccl();
  gocclCall call = {.structSize = sizeof call, .comm = waitingGoccl, .kind = gocclBarrier};
  hostBarrier();
  if (rank == 0) {
    pthread_t aborter = startAborter();
    FAILS(gocclRun(&call, 1), gocclAborted, "abort");
    checkPrompt(aborter);
  } else {
    awaitStep(1);
    while (gocclCommError(call.comm) == gocclSuccess) sleepFor(0.001);
    CONTAINS(gocclLastError(), "rank 0");
  }
  CHECK(gocclRun(&call, 1) != gocclSuccess);
  OK(gocclCommDestroy(call.comm));
}

SCENARIO(abortFromAnotherThread) { runRanks(2, abortGoccl); }

/* NCCL's abort also frees the communicator, while the waiting call is still using it. */
static void abortNccl(void) {
  waitingNccl = joinNccl();
  hostBarrier();
  if (rank == 0) {
    int value = 0;
    pthread_t aborter = startAborter();
    FAILS(ncclAllReduce(&value, &value, 1, ncclInt32, ncclSum, waitingNccl, NULL), ncclRemoteError, "abort");
    checkPrompt(aborter);
  }
  awaitStep(1);
}

SCENARIO(ncclAbortFromAnotherThread) { runRanks(2, abortNccl); }

SCENARIO(ncclAbortDuringInit) {
  ncclUniqueId id;
  OK(ncclGetUniqueId(&id));
  pthread_t aborter = startAborter();
  FAILS(ncclCommInitRank(&waitingNccl, 2, id, 0), ncclRemoteError, "stopped");
  checkPrompt(aborter);
}

static int stopAtThirdAsking(void* count) {
  EQUAL(gettid(), getpid());
  return ++*(int*)count >= 3;
}

static void interruptCall(void) {
  int asked = 0;
  gocclCall call = {.structSize = sizeof call, .comm = joinGoccl(), .kind = gocclBarrier};
  hostBarrier();
  if (rank == 0) {
    call.interrupt = (gocclInterrupt){stopAtThirdAsking, &asked};
    double start = now();
    FAILS(gocclRun(&call, 1), gocclAborted, "");
    EQUAL(asked, 3);
    CHECK(now() - start > 0.1);
    FAILS(gocclCommError(call.comm), gocclAborted, "");
    shared->step = 1;
  }
  awaitStep(1);
}

SCENARIO(interruptStopsACall) { runRanks(2, interruptCall); }

SCENARIO(interruptStopsInit) {
  int asked = 0;
  gocclUniqueId id;
  gocclComm comm;
  gocclConfig config = {.structSize = sizeof config, .interrupt = {stopAtThirdAsking, &asked}};
  OK(gocclGetUniqueId(&id));
  FAILS(gocclCommInit(&comm, &id, 0, 2, &config), gocclAborted, "stopped");
  EQUAL(asked, 3);
}

static void timeOut(void) {
  gocclCall call = {.structSize = sizeof call, .comm = joinGoccl(), .kind = gocclBarrier, .timeout = 0.2};
  if (rank == 0) {
    FAILS(gocclRun(&call, 1), gocclTimeout, "rank 1");
    shared->step = 1;
  }
  awaitStep(1);
}

SCENARIO(timeoutNamesTheLateRank) { runRanks(2, timeOut); }

SCENARIO(initTimeoutNamesTheMissingRank) {
  ncclUniqueId id;
  ncclComm_t comm;
  setenv("GOCCL_INIT_TIMEOUT", "1", 1);
  OK(ncclGetUniqueId(&id));
  FAILS(ncclCommInitRank(&comm, 2, id, 0), ncclRemoteError, "rank 1");
  CHECK(comm == NULL);
}

enum { waiters = 8 }; /* Twice the core's GOMAXPROCS. */

static void* runCheck(void* comm) {
  checkNccl(comm);
  return NULL;
}

static void waitPastHeartbeats(void) {
  setenv("GOCCL_HEARTBEAT_TIMEOUT", "1.5", 1);
  ncclComm_t comms[waiters];
  pthread_t workers[waiters];
  for (int i = 0; i < waiters; i++) comms[i] = joinNccl();
  if (rank == 1) sleepFor(2.5);
  for (int i = 0; i < waiters; i++) pthread_create(&workers[i], NULL, runCheck, comms[i]);
  for (int i = 0; i < waiters; i++) pthread_join(workers[i], NULL);
}

SCENARIO(blockedCallersDoNotStarveHeartbeats) { runRanks(2, waitPastHeartbeats); }
