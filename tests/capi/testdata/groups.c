/* Groups, and threads that drive several ranks. */
#include <pthread.h>

#include "harness.h"

enum { large = 1 << 20 }; /* Too large to be sent before its receive is posted. */

static void passAroundRing(void) {
  ncclComm_t nccl = joinNccl();
  gocclComm comm = joinGoccl();
  int *out = malloc(large * sizeof(int)), *in = calloc(large, sizeof(int)), own = 0;
  int next = (rank + 1) % size, previous = (rank + size - 1) % size;
  for (int i = 0; i < large; i++) out[i] = i + rank;

  OK(ncclGroupStart());
  OK(ncclGroupStart());
  OK(ncclSend(out, large, ncclInt32, next, nccl, NULL));
  OK(ncclRecv(in, large, ncclInt32, previous, nccl, NULL));
  OK(ncclSend(out + 5, 1, ncclInt32, rank, nccl, NULL));
  OK(ncclRecv(&own, 1, ncclInt32, rank, nccl, NULL));
  OK(ncclSend(NULL, 0, ncclInt32, next, nccl, NULL));
  OK(ncclRecv(NULL, 0, ncclInt32, previous, nccl, NULL));
  OK(ncclGroupEnd());
  EQUAL(own + in[9], 0);
  OK(ncclGroupEnd());
  EQUAL(own, 5 + rank);
  for (int i = 0; i < large; i++) EQUAL(in[i], i + previous);

  gocclCall calls[] = {callOf(comm, gocclSend, ints(out, large), ints(NULL, 0), previous),
                       callOf(comm, gocclRecv, ints(NULL, 0), ints(in, large), next)};
  OK(gocclRun(calls, 2));
  for (int i = 0; i < large; i++) EQUAL(in[i], i + next);
}

SCENARIO(ringInOneGroup) { runRanks(3, passAroundRing); }

static void* useAnotherThread(void* comm) {
  FAILS(ncclGroupEnd(), ncclInvalidUsage, "no open group");
  checkNccl(comm);
  return NULL;
}

static void failInsideGroup(void) {
  ncclComm_t comm = joinNccl();
  int value = 1;
  OK(ncclGroupStart());
  OK(ncclAllReduce(&value, &value, 1, ncclInt32, ncclSum, comm, NULL));
  OK(ncclGroupStart());
  FAILS(ncclBcast(&value, 1, ncclInt32, 9, comm, NULL), ncclInvalidArgument, "9");
  FAILS(ncclAllReduce(&value, &value, 1, 77, ncclSum, comm, NULL), ncclInvalidArgument, "77");
  OK(ncclGroupEnd());
  pthread_t other;
  pthread_create(&other, NULL, useAnotherThread, comm);
  pthread_join(other, NULL);
  FAILS(ncclGroupEnd(), ncclInvalidArgument, "Broadcast");
  EQUAL(value, 1);
  FAILS(ncclGroupEnd(), ncclInvalidUsage, "no open group");
  checkNccl(comm);

  gocclComm plain = joinGoccl();
  gocclCall calls[] = {callOf(plain, gocclAllReduce, ints(&value, 1), ints(&value, 1), 0),
                       callOf(plain, gocclBroadcast, ints(&value, 1), ints(&value, 1), 9)};
  FAILS(gocclRun(calls, 2), gocclInvalidArgument, "9");
  checkGoccl(plain);
  EQUAL(value, 1);
}

SCENARIO(aRefusedCallDropsItsGroup) { runRanks(2, failInsideGroup); }

SCENARIO(aDroppedGroupMakesNoCommunicator) {
  ncclUniqueId id;
  ncclComm_t good, bad;
  ncclResult_t state;
  OK(ncclGetUniqueId(&id));
  OK(ncclGroupStart());
  OK(ncclCommInitRank(&good, 2, id, 0));
  FAILS(ncclCommInitRank(&bad, 2, id, 2), ncclInvalidArgument, "no rank 2");
  FAILS(ncclGroupEnd(), ncclInvalidArgument, "no rank 2");
  CHECK(bad == NULL);
  OK(ncclCommGetAsyncError(good, &state));
  EQUAL(state, ncclInvalidUsage);
  OK(ncclCommDestroy(good));
}

static void driveAll(ncclComm_t* comms, int count) {
  for (int length = 1; length <= large; length *= 1024) {
    int* data = malloc(sizeof(int) * length * count);
    OK(ncclGroupStart());
    for (int r = 0; r < count; r++) {
      for (int i = 0; i < length; i++) data[r * length + i] = i + r;
      OK(ncclAllReduce(data + r * length, data + r * length, length, ncclInt32, ncclSum, comms[r], NULL));
    }
    OK(ncclGroupEnd());
    for (int i = 0; i < length * count; i++) EQUAL(data[i], i % length * count + count * (count - 1) / 2);
    free(data);
  }
}

SCENARIO(oneThreadDrivesGroupedRanks) {
  ncclUniqueId id;
  ncclComm_t comms[6];
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  ncclResult_t state;
  config.commName = "six";
  OK(ncclGetUniqueId(&id));
  OK(ncclGroupStart());
  for (int r = 0; r < 6; r++) OK(ncclCommInitRankConfig(&comms[r], 6, id, r, &config));
  OK(ncclGroupEnd());
  driveAll(comms, 6);
  OK(ncclGroupStart());
  for (int r = 0; r < 6; r++) OK(ncclCommFinalize(comms[r]));
  OK(ncclGroupEnd());
  OK(ncclCommGetAsyncError(comms[0], &state));
  EQUAL(state, ncclSuccess);
  FAILS(ncclCommFinalize(comms[0]), ncclInvalidArgument, "finalized already");
  FAILS(ncclBcast(&state, 1, ncclInt32, 0, comms[0], NULL), ncclInvalidArgument, "finalized");
  for (int r = 0; r < 6; r++) OK(ncclCommDestroy(comms[r]));
}

SCENARIO(oneThreadDrivesInitAll) {
  ncclComm_t comms[3];
  OK(ncclCommInitAll(comms, 3, NULL));
  driveAll(comms, 3);
  for (int r = 0; r < 3; r++) OK(ncclCommDestroy(comms[r]));
}

enum { manyThreads = 10 }; /* More than the core's GOMAXPROCS. */

static void* reduceOften(void* comm) {
  for (int i = 0; i < 100; i++) {
    int value = i;
    OK(ncclAllReduce(&value, &value, 1, ncclInt32, ncclSum, comm, NULL));
    EQUAL(value, i * manyThreads);
  }
  OK(ncclCommDestroy(comm));
  return NULL;
}

SCENARIO(aThreadForEachRank) {
  ncclComm_t comms[manyThreads];
  pthread_t workers[manyThreads];
  OK(ncclCommInitAll(comms, manyThreads, NULL));
  for (int r = 0; r < manyThreads; r++) pthread_create(&workers[r], NULL, reduceOften, comms[r]);
  for (int r = 0; r < manyThreads; r++) pthread_join(workers[r], NULL);
}
