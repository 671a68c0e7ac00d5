/* Any library with NCCL's ABI. */
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

#include "worker.h"

typedef struct {
  char bytes[128];
} UniqueId;

enum { kSum = 0 };

typedef int Unrooted(const void* send, void* recv, size_t count, int type, void* comm, void* stream);
typedef int Rooted(const void* send, void* recv, size_t count, int type, int root, void* comm, void* stream);
typedef int Reducing(const void* send, void* recv, size_t count, int type, int op, void* comm, void* stream);
typedef int Transfer(void* data, size_t count, int type, int peer, void* comm, void* stream);

static struct {
  int (*GetVersion)(int* version);
  int (*GetUniqueId)(UniqueId* id);
  int (*CommInitRank)(void** comm, int size, UniqueId id, int rank);
  int (*CommDestroy)(void* comm);
  const char* (*GetErrorString)(int result);
  const char* (*GetLastError)(void* comm);
  int (*MemAlloc)(void** memory, size_t bytes);
  int (*MemFree)(void* memory);
  int (*GroupStart)(void);
  int (*GroupEnd)(void);
  int (*Reduce)(const void* send, void* recv, size_t count, int type, int op, int root, void* comm, void* stream);
  Reducing *AllReduce, *ReduceScatter;
  Unrooted *AllGather, *AlltoAll;
  Rooted *Broadcast, *Gather, *Scatter;
  Transfer *Send, *Recv;
} nccl;

static void* comm;
static int rank, size;

static void check(int result, const char* name) {
  if (result == 0) return;
  const char* detail = nccl.GetLastError ? nccl.GetLastError(comm) : NULL;
  if (!detail || !*detail) detail = nccl.GetErrorString ? nccl.GetErrorString(result) : "no message";
  fail("%s returned %d: %s", name, result, detail);
}

/* A function is needed only by the operations that call it. */
#define CALL(name, ...)                                   \
  do {                                                    \
    if (!nccl.name) fail("the library lacks nccl" #name); \
    check(nccl.name(__VA_ARGS__), "nccl" #name);          \
  } while (0)

static const char* load(const char* path) {
  void* library = open_library(path, RTLD_LOCAL);
#define FIND(name) nccl.name = dlsym(library, "nccl" #name)
  FIND(GetVersion);
  FIND(GetUniqueId);
  FIND(CommInitRank);
  FIND(CommDestroy);
  FIND(GetErrorString);
  FIND(GetLastError);
  FIND(MemAlloc);
  FIND(MemFree);
  FIND(GroupStart);
  FIND(GroupEnd);
  FIND(Reduce);
  FIND(AllReduce);
  FIND(ReduceScatter);
  FIND(AllGather);
  FIND(AlltoAll);
  FIND(Broadcast);
  FIND(Gather);
  FIND(Scatter);
  FIND(Send);
  FIND(Recv);
#undef FIND
  static char version[64];
  int code = 0;
  CALL(GetVersion, &code);
  int major = code < 10000 ? 1000 : 10000;
  snprintf(version, sizeof version, "NCCL %d.%d.%d", code / major, code % major / 100, code % 100);
  return version;
}

const char* nccl_new_token(void) {
  static char token[2 * sizeof(UniqueId) + 1];
  UniqueId id;
  CALL(GetUniqueId, &id);
  to_hex(token, id.bytes, sizeof id.bytes);
  return token;
}

char* nccl_allocate(size_t bytes) {
  void* data;
  CALL(MemAlloc, &data, bytes);
  return data;
}

void nccl_release(char* data) { CALL(MemFree, data); }

static int join(int given_rank, int given_size, const char* token) {
  UniqueId id;
  from_hex(id.bytes, token, sizeof id.bytes);
  rank = given_rank;
  size = given_size;
  CALL(CommInitRank, &comm, size, id, rank);
  return rank;
}

/* All-to-all, gather and scatter for libraries older than NCCL 2.28, which added their functions. */
static void exchange_blocks(const Call* c) {
  CALL(GroupStart);
  for (int peer = 0; peer < size; peer++) {
    bool sends = c->operation == kAllToAll || (c->operation == kGather ? peer : rank) == kRoot;
    bool receives = c->operation == kAllToAll || (c->operation == kGather ? rank : peer) == kRoot;
    char* from = c->send + (c->operation == kGather ? 0 : peer * c->bytes);
    char* to = c->recv + (c->operation == kScatter ? 0 : peer * c->bytes);
    if (sends) CALL(Send, from, c->count, c->type, peer, comm, c->stream);
    if (receives) CALL(Recv, to, c->count, c->type, peer, comm, c->stream);
  }
  CALL(GroupEnd);
}

static void call(const Call* c) {
  switch (c->operation) {
    case kAllReduce:
      CALL(AllReduce, c->send, c->recv, c->count, c->type, kSum, comm, c->stream);
      return;
    case kBroadcast:
      CALL(Broadcast, c->send, c->recv, c->count, c->type, kRoot, comm, c->stream);
      return;
    case kReduce:
      CALL(Reduce, c->send, c->recv, c->count, c->type, kSum, kRoot, comm, c->stream);
      return;
    case kAllGather:
      CALL(AllGather, c->send, c->recv, c->count, c->type, comm, c->stream);
      return;
    case kReduceScatter:
      CALL(ReduceScatter, c->send, c->recv, c->count, c->type, kSum, comm, c->stream);
      return;
    case kAllToAll:
      if (!nccl.AlltoAll) break;
      CALL(AlltoAll, c->send, c->recv, c->count, c->type, comm, c->stream);
      return;
    case kGather:
      if (!nccl.Gather) break;
      CALL(Gather, c->send, c->recv, c->count, c->type, kRoot, comm, c->stream);
      return;
    case kScatter:
      if (!nccl.Scatter) break;
      CALL(Scatter, c->send, c->recv, c->count, c->type, kRoot, comm, c->stream);
      return;
    case kSendRecv:
      CALL(GroupStart);
      CALL(Send, c->send, c->count, c->type, (rank + 1) % size, comm, c->stream);
      CALL(Recv, c->recv, c->count, c->type, (rank + size - 1) % size, comm, c->stream);
      CALL(GroupEnd);
      return;
  }
  exchange_blocks(c);
}

static void leave(void) {
  void* leaving = comm;
  comm = NULL;
  if (leaving) CALL(CommDestroy, leaving);
}

const Library nccl_library = {load, join, call, leave};
