/* Bad handles and arguments get an error that names them, and the communicator stays usable. */
#include <math.h>
#include <pthread.h>

#include "harness.h"

ncclResult_t ncclCommResume(ncclComm_t);

static void refuseHandle(uint64_t handle, const char* why) {
  int value = 0;
  ncclResult_t state;
  gocclCall call = callOf(handle, gocclAllReduce, ints(&value, 1), ints(&value, 1), 0);
  FAILS(gocclRun(&call, 1), gocclInvalidArgument, why);
  FAILS(gocclCommRank(handle, &value, NULL), gocclInvalidArgument, why);
  FAILS(gocclCommError(handle), gocclInvalidArgument, why);
  FAILS(gocclCommAbort(handle), gocclInvalidArgument, why);
  FAILS(gocclCommDestroy(handle), gocclInvalidArgument, why);
  FAILS(ncclBcast(&value, 1, ncclInt32, 0, (ncclComm_t)handle, NULL), ncclInvalidArgument, why);
  FAILS(ncclCommGetAsyncError((ncclComm_t)handle, &state), ncclInvalidArgument, why);
}

static void misuseHandles(void) {
  refuseHandle(12345, "not a handle");
  EQUAL(threads(), 1);
  OK(ncclCommDestroy(joinNccl()));
  gocclComm old = joinGoccl();
  OK(gocclCommDestroy(old));
  gocclComm comm = joinGoccl();
  CHECK(comm != old);
  refuseHandle(old, "has been destroyed");
  refuseHandle(0, "NULL");
  refuseHandle((uintptr_t)&old, "not a communicator");
  refuseHandle(UINT64_MAX, "not a communicator");
  OK(ncclCommDestroy(NULL));
  OK(ncclCommFinalize(NULL));
  OK(ncclCommAbort(NULL));

  gocclWork work;
  OK(gocclRun(NULL, 0));
  OK(gocclStart(NULL, 0, &work));
  OK(gocclWorkWait(work, 0));
  refuseHandle(work, "not a communicator");
  FAILS(gocclWorkWait(comm, 0), gocclInvalidArgument, "not a work");
  FAILS(gocclWorkWait(work, NAN), gocclInvalidArgument, "NaN");
  OK(gocclWorkFree(work));
  FAILS(gocclWorkFree(work), gocclInvalidArgument, "destroyed");
  checkGoccl(comm);
}

SCENARIO(badHandles) { runRanks(1, misuseHandles); }

#define REFUSED(change, part)                              \
  do {                                                     \
    gocclCall call = good;                                 \
    change;                                                \
    FAILS(gocclRun(&call, 1), gocclInvalidArgument, part); \
  } while (0)

static void misuseGoccl(void) {
  int data[4] = {0};
  gocclComm comm = joinGoccl(), other;
  const gocclCall good = callOf(comm, gocclAllReduce, ints(data, 2), ints(data, 2), 0);
  gocclBuffer nested[2] = {{.count = 2, .blocks = nested}};
  REFUSED(call.structSize = 0, "structSize");
  REFUSED(call.kind = 0, "operation");
  REFUSED(call.kind = 256 + gocclAllReduce, "257");
  REFUSED(call.op = 99, "99");
  REFUSED(call.op = 256, "256");
  REFUSED(call.send.type = call.recv.type = 99, "99");
  REFUSED(call.send.type = call.recv.type = -256, "-256");
  REFUSED(call.recv.type = gocclFloat32, "float32");
  REFUSED(call.send.memory = 3, "memory");
  REFUSED(call.send.data = NULL, "");
  REFUSED(call.recv.count = 1, "");
  REFUSED(call.send.count = call.recv.count = -5, "-5");
  REFUSED(call.send.count = call.recv.count = INT64_MAX, "");
  REFUSED(call.recv.count = GOCCL_IMPLIED_COUNT, "GOCCL_IMPLIED_COUNT");
  REFUSED((call.kind = gocclAllToAll, call.send.count = call.recv.count = GOCCL_IMPLIED_COUNT), "GOCCL_IMPLIED_COUNT");
  REFUSED((call.kind = gocclAllGather, call.send.count = INT64_MAX, call.recv.count = -1), "too large");
  REFUSED((call.kind = gocclAllGather, call.recv.blocks = nested, call.recv.count = 1000), "list of 1000");
  REFUSED((call.kind = gocclAllGather, call.recv.blocks = nested), "itself a list");
  REFUSED((call.kind = gocclBroadcast, call.root = 2), "2");
  REFUSED((call.kind = gocclSend, call.root = GOCCL_ANY_RANK), "-1");
  REFUSED(call.op = gocclPreMulSum, "");
  REFUSED(call.timeout = -1, "timeout");
  REFUSED(call.bits = 256 + 8, "264");
  REFUSED(call.bits = 8, "int32");
  const int64_t two = 2;
  const gocclView column = {data, data + 2, &two, &two, .dimensions = 1, .elementSize = sizeof(int)};
  gocclView view;
  REFUSED(call.viewCount = 1, "NULL");
  REFUSED((call.views = &column, call.viewCount = -1), "viewCount is -1");
  REFUSED((view = column, view.dimensions = -1, call.views = &view, call.viewCount = 1), "-1 dimensions");
  REFUSED((view = column, view.strides = NULL, call.views = &view, call.viewCount = 1), "strides of NULL");
  REFUSED((view = column, view.elementSize = 3, call.views = &view, call.viewCount = 1), "element size is 3");
  FAILS(gocclRun(NULL, 1), gocclInvalidArgument, "NULL");
  FAILS(gocclStart(&good, 1, NULL), gocclInvalidArgument, "NULL");

  /* The structure of a caller built with an earlier header ends before the views. */
  gocclCall older = good;
  older.structSize = offsetof(gocclCall, views);
  older.viewCount = older.bits = -1;
  OK(gocclRun(&older, 1));

  /* A caller built with a later header is served until it uses a later field. */
  struct {
    gocclCall call;
    uint64_t later;
  } newer[2] = {{good, 0}, {good, 1}};
  newer[0].call.structSize = newer[1].call.structSize = sizeof *newer;
  FAILS(gocclRun(&newer->call, 2), gocclInvalidArgument, "does not have");
  newer[1].later = 0;
  OK(gocclRun(&newer->call, 2));

  gocclUniqueId id = {{0}};
  FAILS(gocclGetUniqueId(NULL), gocclInvalidArgument, "NULL");
  FAILS(gocclCommInit(&other, &id, 0, 2, NULL), gocclInvalidArgument, "id");
  FAILS(gocclCommInit(&other, NULL, 0, 2, NULL), gocclInvalidArgument, "NULL");
  FAILS(gocclCommInit(NULL, &id, 0, 2, NULL), gocclInvalidArgument, "NULL");
  FAILS(gocclCommInit(&other, &id, 0, 2, &(gocclConfig){0}), gocclInvalidArgument, "structSize");
  id = shareId();
  FAILS(gocclCommInit(&other, &id, 2, 2, NULL), gocclInvalidArgument, "2");
  FAILS(gocclCommInit(&other, &id, 0, 0, NULL), gocclInvalidArgument, "0");
  EQUAL(other, 0);
  OK(gocclCommError(comm));
  checkGoccl(comm);
}

SCENARIO(badGocclArguments) { runRanks(2, misuseGoccl); }

static void misuseNccl(void) {
  int data[4] = {0};
  ncclComm_t comm = joinNccl(), other;
  ncclRedOp_t op;
  FAILS(ncclAllReduce(data, data, 0, ncclNumTypes, ncclSum, comm, NULL), ncclInvalidArgument, "12");
  FAILS(ncclAllReduce(data, data, 0, ncclInt32, ncclNumOps, comm, NULL), ncclInvalidArgument, "operator 5");
  FAILS(ncclAllReduce(data, data, SIZE_MAX, ncclInt8, ncclSum, comm, NULL), ncclInvalidArgument, "too large");
  FAILS(ncclAlltoAll(data, data, INT64_MAX, ncclInt8, comm, NULL), ncclInvalidArgument, "too large");
  FAILS(ncclAllReduce(NULL, data, 1, ncclInt32, ncclSum, comm, NULL), ncclInvalidArgument, "AllReduce");
  FAILS(ncclReduce(data, data, 0, ncclInt32, ncclSum, -1, comm, NULL), ncclInvalidArgument, "-1");
  FAILS(ncclRecv(data, 1, ncclInt32, -1, comm, NULL), ncclInvalidArgument, "-1");
  FAILS(ncclSend(data, 1, ncclInt32, 2, comm, NULL), ncclInvalidArgument, "2");
  FAILS(ncclCommCount(comm, NULL), ncclInvalidArgument, "NULL");
  FAILS(ncclCommGetAsyncError(comm, NULL), ncclInvalidArgument, "NULL");
  FAILS(ncclRedOpCreatePreMulSum(&op, NULL, ncclInt32, ncclScalarHostImmediate, comm), ncclInvalidArgument, "NULL");
  FAILS(ncclRedOpCreatePreMulSum(&op, data, ncclInt32, 2, comm), ncclInvalidArgument, "residence");
  FAILS(ncclCommInitAll(&other, 0, NULL), ncclInvalidArgument, "0 ranks");
  FAILS(ncclCommInitRankConfig(&other, 1, asNccl(shared->id), 0, &(ncclConfig_t){0}), ncclInvalidArgument,
        "INITIALIZER");
  FAILS(ncclCommResume(comm), ncclInvalidUsage, "is not suspended");
  FAILS(ncclSend(data, 1, ncclInt32, rank, comm, NULL), ncclInvalidUsage, "one group");
  OK(ncclGroupStart());
  OK(ncclRecv(data, 1, ncclInt32, rank, comm, NULL));
  FAILS(ncclGroupEnd(), ncclInvalidUsage, "one group");
  for (int result = -1; result <= ncclNumResults; result++) CHECK(strlen(ncclGetErrorString(result)) > 0);
  checkNccl(comm);
}

SCENARIO(badNcclArguments) { runRanks(2, misuseNccl); }

static void* failElsewhere(void* unused) {
  EQUAL(strlen(gocclLastError()), 0);
  FAILS(gocclCommAbort(1), gocclInvalidArgument, "handle");
  FAILS(ncclGroupEnd(), ncclInvalidUsage, "group");
  return unused;
}

SCENARIO(lastErrorsBelongToThreadAndProcess) {
  FAILS(gocclGetUniqueId(NULL), gocclInvalidArgument, "unique id");
  pthread_t other;
  pthread_create(&other, NULL, failElsewhere, NULL);
  pthread_join(other, NULL);
  CONTAINS(gocclLastError(), "unique id");
  CONTAINS(ncclGetLastError(NULL), "no open group");
}

SCENARIO(settingsAreReadAtEachInit) {
  ncclComm_t comm;
  OK(ncclCommInitAll(&comm, 1, NULL));
  setenv("GOCCL_INIT_TIMEOUT", "soon", 1);
  FAILS(ncclCommInitAll(&comm, 1, NULL), ncclInvalidArgument, "GOCCL_INIT_TIMEOUT=\"soon\"");
  unsetenv("GOCCL_INIT_TIMEOUT");
  OK(ncclCommInitAll(&comm, 1, NULL));
}

SCENARIO(versionSetting) {
  static const struct {
    const char* text;
    int want;
  } good[] = {{"", 23203}, {"22809", 22809}, {"2.28.9", 22809}, {" \"2.30\"\r", 23000}, {"2.7.8", 2708}};
  static const char* const bad[] = {"new",  "2", "2.28.", "2.28.9.1", "-22809", "22809x", "99999999999999999999",
                                    "2.100"};
  int version;
  for (size_t i = 0; i < sizeof good / sizeof *good; i++) {
    setenv("GOCCL_NCCL_VERSION", good[i].text, 1);
    OK(ncclGetVersion(&version));
    EQUAL(version, good[i].want);
  }
  for (size_t i = 0; i < sizeof bad / sizeof *bad; i++) {
    setenv("GOCCL_NCCL_VERSION", bad[i], 1);
    FAILS(ncclGetVersion(&version), ncclInvalidArgument, "GOCCL_NCCL_VERSION");
  }
}
