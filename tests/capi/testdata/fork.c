/* Processes forked after the core has started. */
#include <pthread.h>

#include "harness.h"

static gocclComm comm;
static ncclComm_t nccl;
static int descriptorsBefore;

static void useInherited(void) {
  int value = 0;
  gocclCall call = callOf(comm, gocclAllReduce, ints(&value, 1), ints(&value, 1), 0);
  FAILS(gocclRun(&call, 1), gocclInvalidArgument, "fork");
  FAILS(gocclCommAbort(comm), gocclInvalidArgument, "fork");
  FAILS(gocclCommDestroy(comm), gocclInvalidArgument, "fork");
  FAILS(ncclBcast(&value, 1, ncclInt32, 0, nccl, NULL), ncclInvalidArgument, "fork");
  FAILS(ncclCommDestroy(nccl), ncclInvalidArgument, "fork");
}

static void beWorker(void) {
  useInherited();
  EQUAL(threads(), 1);
  EQUAL(cores(), 1);
  for (int fd = descriptorsBefore; fd < 256; fd++) {
    char path[64], target[256] = "";
    snprintf(path, sizeof path, "/proc/self/fd/%d", fd);
    if (readlink(path, target, sizeof target - 1) > 0 && strstr(target, "socket:"))
      die(__FILE__, __LINE__, "%s is open", target);
  }
}

static void endThread(void) { pthread_exit(NULL); }

static void forkWorkers(void) {
  descriptorsBefore = descriptors();
  comm = joinGoccl();
  nccl = joinNccl();
  for (int i = 0; i < 10; i++) {
    pid_t worker = startChild(i % 2 ? beWorker : endThread);
    checkGoccl(comm);
    checkNccl(nccl);
    EQUAL(waitFor(worker), 0);
  }
}

SCENARIO(forkedWorkersLeaveTheParentAlone) { runRanks(2, forkWorkers); }

static int generation;

static void joinAgain(void) {
  if (generation > 0) useInherited();
  gocclComm ownGoccl = joinGoccl();
  ncclComm_t ownNccl = joinNccl();
  EQUAL(cores(), generation + 1);
  if (generation > 0) useInherited();
  comm = ownGoccl;
  nccl = ownNccl;
  checkGoccl(comm);
  generation++;
  if (generation < 3) EQUAL(waitFor(startChild(joinAgain)), 0);
  checkNccl(nccl);
  OK(gocclCommDestroy(comm));
  OK(ncclCommDestroy(nccl));
}

SCENARIO(childrenAndGrandchildrenMakeTheirOwn) { runRanks(2, joinAgain); }

static void joinParentsId(void) {
  OK(ncclCommInitRank(&nccl, size, asNccl(shared->id), rank));
  checkNccl(nccl);
  OK(ncclCommDestroy(nccl));
}

/* The parent uses one front and its children the other. */
SCENARIO(anIdMadeBeforeFork) {
  OK(gocclGetUniqueId(&shared->id));
  pid_t children[2];
  for (size = 2, rank = 0; rank < size; rank++) children[rank] = startChild(joinParentsId);
  for (int i = 0; i < 2; i++) EQUAL(waitFor(children[i]), 0);
}

static void* reduceAlone(void* unused) {
  ncclComm_t own;
  int value = 3, sum = 0;
  OK(ncclCommInitAll(&own, 1, NULL));
  OK(ncclAllReduce(&value, &sum, 1, ncclInt32, ncclSum, own, NULL));
  EQUAL(sum, 3);
  return unused;
}

static void beAlone(void) { reduceAlone(NULL); }

SCENARIO(forkWhileAnotherThreadLoadsTheCore) {
  pthread_t loader;
  pid_t children[6];
  pthread_create(&loader, NULL, reduceAlone, NULL);
  for (int i = 0; i < 6; i++) {
    children[i] = startChild(beAlone);
    sleepFor(0.001);
  }
  pthread_join(loader, NULL);
  for (int i = 0; i < 6; i++) EQUAL(waitFor(children[i]), 0);
}
