/* A profiler plugin and an NVTX tool that print what they are told. Its layouts are written out apart from goccl's. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

typedef struct {
  uint64_t type;
  const char* parent;
  int rank;
  union {
    struct {
      uint64_t seqNumber;
      const char *func, *sendBuff, *recvBuff;
      size_t count;
      int root;
      const char* datatype;
      uint8_t nChannels, nWarps;
      const char *algo, *proto;
    } coll;
    struct {
      int pid;
      uint8_t channelId;
      int peer, nSteps, chunkSize, isSend;
    } proxyOp;
  };
} Event;

#define SAY(...)                                       \
  do {                                                 \
    FILE* file = fopen(getenv("GOCCL_TEST_LOG"), "a"); \
    fprintf(file, __VA_ARGS__);                        \
    fclose(file);                                      \
  } while (0)

typedef void (*Logger)(int, unsigned long, const char*, int, const char*, ...);

static int init(void** context, uint64_t id, int* mask, const char* name, int hosts, int size, int rank, Logger log) {
  *mask = atoi(getenv("GOCCL_TEST_MASK"));
  SAY("init rank %d of %d on %d hosts\n", rank, size, hosts);
  log(2, 0, __FILE__, __LINE__, "hello from %s", "the plugin");
  return 0;
}

static int init4(void** context, int* mask, const char* name, uint64_t id, int hosts, int size, int rank, Logger log) {
  return init(context, id, mask, name, hosts, size, rank, log);
}

static int start(void* context, const char** handle, Event* e) {
  static const char* names[] = {"Group",    "Coll",      "P2p",      "ProxyOp", "ProxyStep", "ProxyCtrl",
                                "KernelCh", "NetPlugin", "GroupApi", "CollApi", "P2pApi"};
  *handle = names[__builtin_ctz(e->type)];
  SAY("start %s in %s\n", *handle, e->parent ? e->parent : "nothing");
  if (e->type == 2) SAY("%s %d: %zu of %s\n", e->coll.func, (int)e->coll.seqNumber, e->coll.count, e->coll.datatype);
  if (e->type == 2) SAY("by %s in %s on %d\n", e->coll.algo, e->coll.proto, e->coll.nChannels);
  if (e->type == 8)
    SAY("rank %d, peer %d, sends %d, steps %d\n", e->rank, e->proxyOp.peer, e->proxyOp.isSend, e->proxyOp.nSteps);
  return 0;
}

static int stop(const char* handle) {
  SAY("stop %s\n", handle);
  return 0;
}

static int state(void) { return 0; }

static int finalize(void) {
  SAY("finalize\n");
  return 0;
}

#if VERSION == 4
void* ncclProfiler_v4[] = {"test", init4, start, stop, state, finalize};
#else
void* ncclProfiler_v6[] = {"test", init, start, stop, state, finalize};
#endif

#if __has_include(<nvtx3/nvToolsExt.h>)
#define NVTX_NO_IMPL
#include <nvtx3/nvToolsExt.h>

static nvtxRangeId_t startRange(const char* text) {
  SAY("range %s\n", text);
  return 7;
}

static void endRange(nvtxRangeId_t id) { SAY("end of range %d\n", (int)id); }

int InitializeInjectionNvtx2(NvtxGetExportTableFunc_t exports) {
  NvtxFunctionTable table;
  unsigned size;
  const NvtxExportTableCallbacks* callbacks = exports(NVTX_ETID_CALLBACKS);
  if (!callbacks->GetModuleFunctionTable(NVTX_CB_MODULE_CORE, &table, &size) || size < NVTX_CBID_CORE_SIZE) return 0;
  *table[NVTX_CBID_CORE_RangeStartA] = (NvtxFunctionPointer)startRange;
  *table[NVTX_CBID_CORE_RangeEnd] = (NvtxFunctionPointer)endRange;
  return 1;
}
#endif
