/* Every operation, through both fronts, against values worked out here. */
#include "harness.h"

enum { untouched = -7 };

static gocclComm comm;
static ncclComm_t nccl;

static int input(int from, int i) { return from * 1000003 + i * 7 + 1; }

static int sum(int i) {
  int total = 0;
  for (int from = 0; from < size; from++) total += input(from, i);
  return total;
}

static bool splitsSend(gocclKind k) { return k == gocclReduceScatter || k == gocclScatter || k == gocclAllToAll; }
static bool splitsRecv(gocclKind k) { return k == gocclAllGather || k == gocclGather || k == gocclAllToAll; }

static int expected(gocclKind kind, int root, int count, int i) {
  switch (kind) {
    case gocclAllReduce:
    case gocclReduce:
      return sum(i);
    case gocclBroadcast:
      return input(root, i);
    case gocclReduceScatter:
      return sum(rank * count + i);
    case gocclScatter:
      return input(root, rank * count + i);
    case gocclAllToAll:
      return input(i / count, rank * count + i % count);
    default:
      return input(i / count, i % count);
  }
}

typedef void Runner(gocclKind kind, int* send, int* recv, int count, int root);

static void viaNccl(gocclKind kind, int* send, int* recv, int count, int root) {
  if (kind == gocclAllReduce) OK(ncclAllReduce(send, recv, count, ncclInt32, ncclSum, nccl, NULL));
  if (kind == gocclReduce) OK(ncclReduce(send, recv, count, ncclInt32, ncclSum, root, nccl, NULL));
  if (kind == gocclReduceScatter) OK(ncclReduceScatter(send, recv, count, ncclInt32, ncclSum, nccl, NULL));
  if (kind == gocclBroadcast && send != recv) OK(ncclBroadcast(send, recv, count, ncclInt32, root, nccl, NULL));
  if (kind == gocclBroadcast && send == recv) OK(ncclBcast(recv, count, ncclInt32, root, nccl, NULL));
  if (kind == gocclAllGather) OK(ncclAllGather(send, recv, count, ncclInt32, nccl, NULL));
  if (kind == gocclAllToAll) OK(ncclAlltoAll(send, recv, count, ncclInt32, nccl, NULL));
  if (kind == gocclGather) OK(ncclGather(send, recv, count, ncclInt32, root, nccl, NULL));
  if (kind == gocclScatter) OK(ncclScatter(send, recv, count, ncclInt32, root, nccl, NULL));
}

static void viaNcclGroup(gocclKind kind, int* send, int* recv, int count, int root) {
  OK(ncclGroupStart());
  viaNccl(kind, send, recv, count, root);
  OK(ncclGroupEnd());
}

static gocclCall describe(gocclKind kind, int* send, int* recv, int count, int root) {
  return callOf(comm, kind, ints(send, splitsSend(kind) ? count * size : count),
                ints(recv, splitsRecv(kind) ? count * size : count), root);
}

static void viaRun(gocclKind kind, int* send, int* recv, int count, int root) {
  gocclCall call = describe(kind, send, recv, count, root);
  OK(gocclRun(&call, 1));
}

/* Also leaves to goccl what it can work out. */
static void viaStart(gocclKind kind, int* send, int* recv, int count, int root) {
  gocclCall call = describe(kind, send, recv, count, root);
  call.send.memory = call.recv.memory = gocclDetectMemory;
  if (splitsSend(kind) != splitsRecv(kind)) (splitsSend(kind) ? &call.send : &call.recv)->count = GOCCL_IMPLIED_COUNT;
  gocclWork work;
  OK(gocclStart(&call, 1, &work));
  memset(&call, 0xff, sizeof call);
  OK(gocclWorkWait(work, -1));
  OK(gocclWorkFree(work));
}

static void checkCollective(Runner* run, gocclKind kind, int count, bool inPlace) {
  int root = (kind + count) % size;
  bool sends = rank == root || (kind != gocclBroadcast && kind != gocclScatter);
  bool receives = rank == root || (kind != gocclReduce && kind != gocclGather);
  int sendCount = splitsSend(kind) ? count * size : count, recvCount = splitsRecv(kind) ? count * size : count;

  /* Both buffers lie in one array, so that a stray write shows. */
  int length = 2 * count * size + 3, *memory = malloc(length * sizeof(int)), *want = malloc(length * sizeof(int));
  int sendAt = 1, recvAt = 2 + count * size;
  if (inPlace) {
    sendAt = 1 + (splitsRecv(kind) ? rank * count : 0);
    recvAt = 1 + (splitsSend(kind) ? rank * count : 0);
  }
  for (int i = 0; i < length; i++) memory[i] = want[i] = untouched;
  for (int i = 0; sends && i < sendCount; i++) memory[sendAt + i] = want[sendAt + i] = input(rank, i);
  for (int i = 0; receives && i < recvCount; i++) want[recvAt + i] = expected(kind, root, count, i);

  run(kind, sends || inPlace ? memory + sendAt : NULL, receives || inPlace ? memory + recvAt : NULL, count, root);
  for (int i = 0; i < length; i++) {
    if (memory[i] == want[i]) continue;
    die(__FILE__, __LINE__, "kind %d, count %d, in place %d: [%d] is %d, not %d", kind, count, inPlace, i, memory[i],
        want[i]);
  }
  free(memory);
  free(want);
}

static void everyCollective(void) {
  comm = joinGoccl();
  nccl = joinNccl();
  Runner* runners[] = {viaRun, viaStart, viaNccl, viaNcclGroup};
  int counts[] = {0, 1, 5, 70001};
  for (int run = 0; run < 4; run++) {
    for (gocclKind kind = gocclAllReduce; kind <= gocclScatter; kind++) {
      for (int i = 0; i < 4; i++) {
        checkCollective(runners[run], kind, counts[i], false);
        if (kind != gocclAllToAll) checkCollective(runners[run], kind, counts[i], true);
      }
    }
  }
  int gotRank, gotSize;
  OK(gocclCommRank(comm, &gotRank, &gotSize));
  CHECK(gotRank == rank && gotSize == size);
  OK(ncclCommUserRank(nccl, &gotRank));
  OK(ncclCommCount(nccl, &gotSize));
  CHECK(gotRank == rank && gotSize == size);
  EQUAL(cores(), 1);
  OK(gocclCommDestroy(comm));
  OK(ncclCommDestroy(nccl));
}

SCENARIO(collectivesOnOneRank) { runRanks(1, everyCollective); }
SCENARIO(collectivesOnTwoRanks) { runRanks(2, everyCollective); }
SCENARIO(collectivesOnFiveRanks) { runRanks(5, everyCollective); }

/* Two ranks give the bit patterns of 2 and 3, so a type or operator that is taken for another shows. */
static void typesAndOperators(void) {
  static const struct {
    int bytes;
    uint64_t two, three, results[ncclNumOps]; /* 5, 6, 3, 2, and 2.5 or 2 */
  } types[ncclNumTypes] = {
      [ncclInt8] = {1, 2, 3, {5, 6, 3, 2, 2}},
      [ncclUint8] = {1, 2, 3, {5, 6, 3, 2, 2}},
      [ncclInt32] = {4, 2, 3, {5, 6, 3, 2, 2}},
      [ncclUint32] = {4, 2, 3, {5, 6, 3, 2, 2}},
      [ncclInt64] = {8, 2, 3, {5, 6, 3, 2, 2}},
      [ncclUint64] = {8, 2, 3, {5, 6, 3, 2, 2}},
      [ncclFloat16] = {2, 0x4000, 0x4200, {0x4500, 0x4600, 0x4200, 0x4000, 0x4100}},
      [ncclFloat32] = {4, 0x40000000, 0x40400000, {0x40a00000, 0x40c00000, 0x40400000, 0x40000000, 0x40200000}},
      [ncclFloat64] = {8,
                       0x4000ul << 48,
                       0x4008ul << 48,
                       {0x4014ul << 48, 0x4018ul << 48, 0x4008ul << 48, 0x4000ul << 48, 0x4004ul << 48}},
      [ncclBfloat16] = {2, 0x4000, 0x4040, {0x40a0, 0x40c0, 0x4040, 0x4000, 0x4020}},
      [ncclFloat8e4m3] = {1, 0x40, 0x44, {0x4a, 0x4c, 0x44, 0x40, 0x42}},
      [ncclFloat8e5m2] = {1, 0x40, 0x42, {0x45, 0x46, 0x42, 0x40, 0x41}},
  };
  comm = joinGoccl();
  nccl = joinNccl();
  for (int type = 0; type < ncclNumTypes; type++) {
    for (int op = 0; op < ncclNumOps; op++) {
      uint64_t mine = rank ? types[type].three : types[type].two, first = -1, second = -1, want = -1;
      memcpy(&want, &types[type].results[op], types[type].bytes);
      OK(ncclAllReduce(&mine, &first, 1, type, op, nccl, NULL));
      gocclCall call = callOf(comm, gocclAllReduce, (gocclBuffer){.data = &mine, .count = 1, .type = type},
                              (gocclBuffer){.data = &second, .count = 1, .type = type}, 0);
      call.op = op;
      OK(gocclRun(&call, 1));
      if (first != want || second != want)
        die(__FILE__, __LINE__, "type %d, op %d: %lx and %lx", type, op, first, second);
    }
  }
  for (gocclOp op = gocclBitAnd; op <= gocclBitXor; op++) {
    int bits = rank ? 12 : 10;
    gocclCall call = callOf(comm, gocclAllReduce, ints(&bits, 1), ints(&bits, 1), 0);
    call.op = op;
    OK(gocclRun(&call, 1));
    EQUAL(bits, op == gocclBitAnd ? 8 : op == gocclBitOr ? 14 : 6);
  }
}

SCENARIO(everyTypeAndOperator) { runRanks(2, typesAndOperators); }

static void preMultiply(void) {
  nccl = joinNccl();
  ncclComm_t other = joinNccl();
  float scale = rank + 2, value = 10, result;
  ncclRedOp_t copied, live;
  OK(ncclRedOpCreatePreMulSum(&copied, &scale, ncclFloat32, ncclScalarHostImmediate, nccl));
  OK(ncclRedOpCreatePreMulSum(&live, &scale, ncclFloat32, ncclScalarDevice, nccl));
  scale = rank + 0.5;
  OK(ncclAllReduce(&value, &result, 1, ncclFloat32, live, nccl, NULL));
  EQUAL(result, 5 + 15);
  FAILS(ncclAllReduce(&value, &result, 1, ncclInt32, copied, nccl, NULL), ncclInvalidArgument, "made for float32");
  FAILS(ncclAllReduce(&value, &result, 1, ncclFloat32, copied, other, NULL), ncclInvalidArgument, "no such PreMulSum");

  OK(ncclGroupStart());
  OK(ncclAllReduce(&value, &result, 1, ncclFloat32, copied, nccl, NULL));
  OK(ncclRedOpDestroy(copied, nccl));
  OK(ncclGroupEnd());
  EQUAL(result, 20 + 30);
  FAILS(ncclRedOpDestroy(copied, nccl), ncclInvalidArgument, "no such PreMulSum");
  FAILS(ncclRedOpDestroy(ncclSum, nccl), ncclInvalidArgument, "built-in");

  double factor = rank + 4;
  gocclBuffer buffer = {.data = &value, .count = 1, .type = gocclFloat32};
  gocclCall call = callOf(joinGoccl(), gocclAllReduce, buffer, buffer, 0);
  call.op = gocclPreMulSum;
  call.scale = (gocclBuffer){.data = &factor, .count = 1, .type = gocclFloat64};
  OK(gocclRun(&call, 1));
  EQUAL(value, 40 + 50);
}

SCENARIO(preMulSum) { runRanks(2, preMultiply); }

static void gatherLists(void) {
  int mine[3] = {rank * 10, rank * 10 + 1, rank * 10 + 2}, first[1], second[3], counts[] = {1, 3, 0};
  gocclBuffer blocks[] = {ints(first, 1), ints(second, 3), ints(NULL, 0)};
  gocclCall call =
      callOf(joinGoccl(), gocclAllGather, ints(mine, counts[rank]), (gocclBuffer){.count = 3, .blocks = blocks}, 0);
  OK(gocclRun(&call, 1));
  CHECK(first[0] == 0 && second[0] == 10 && second[1] == 11 && second[2] == 12);
}

SCENARIO(unevenLists) { runRanks(3, gatherLists); }

static void exchangeTags(void) {
  comm = joinGoccl();
  int values[2] = {70, 30};
  gocclWork works[2];
  if (rank == 1) awaitStep(1);
  for (int i = 0; i < 2; i++) {
    if (rank == 0) values[i] = 0;
    gocclCall call =
        callOf(comm, rank ? gocclSend : gocclRecv, ints(&values[i], 1), ints(&values[i], 1), rank ? 0 : GOCCL_ANY_RANK);
    call.tag = i == rank ? 3 : 7;
    OK(gocclStart(&call, 1, &works[i]));
  }
  if (rank == 0) {
    EQUAL(gocclWorkWait(works[0], 0), gocclInProgress);
    EQUAL(gocclWorkWait(works[0], 0.01), gocclInProgress);
    shared->step = 1;
  }
  for (int i = 0; i < 2; i++) {
    int source;
    OK(gocclWorkWait(works[i], 30));
    OK(gocclWorkWait(works[i], 0));
    OK(gocclWorkJoin(works[i], NULL));
    OK(gocclWorkSource(works[i], &source));
    EQUAL(source, rank ? GOCCL_ANY_RANK : 1);
    OK(gocclWorkFree(works[i]));
  }
  if (rank == 0) CHECK(values[0] == 30 && values[1] == 70);
  OK(gocclCommDestroy(comm));
}

SCENARIO(tagsAndWork) { runRanks(2, exchangeTags); }

static void waitAtBarrier(void) {
  gocclCall call = {.structSize = sizeof call, .comm = joinGoccl(), .kind = gocclBarrier};
  sleepFor(rank * 0.03);
  shared->step++;
  OK(gocclRun(&call, 1));
  EQUAL(shared->step, size);
}

SCENARIO(barrier) { runRanks(3, waitAtBarrier); }
