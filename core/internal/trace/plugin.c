#include <dlfcn.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "_cgo_export.h"

// Version 4 reads only the first byte of type, and no field that later versions added.
typedef struct {
  uint64_t type;
  uintptr_t parent;
  int rank;
  union {
    struct {
      bool captured;
      int depth;
    } groupApi;
    struct {
      uintptr_t operation, count, datatype;
      int root;
      uintptr_t stream;
    } collApi;
    struct {
      uintptr_t operation, count, datatype, stream;
    } p2pApi;
    struct {
      uintptr_t seq, operation, send, recv, count;
      int root;
      uintptr_t datatype;
      uint8_t channels, warps;
      uintptr_t algorithm, protocol, group;
    } coll;
    struct {
      uintptr_t operation, buffer, datatype, count;
      int peer;
      uint8_t channels;
      uintptr_t group;
    } p2p;
    struct {
      pid_t pid;
      uint8_t channel;
      int peer, steps, bytes, sends;
    } proxyOp;
    int step;
    struct {
      uint8_t channel;
      uint64_t time;
    } kernelCh;
    char room[128];
  };
} Descriptor;

typedef void (*Logger)(int level, unsigned long flags, const char* file, int line, const char* format, ...);

typedef struct {
  const char* name;
  union {
    int (*init4)(uintptr_t*, int* mask, const char* name, uint64_t id, int hosts, int size, int rank, Logger);
    int (*init)(uintptr_t*, uint64_t id, int* mask, const char* name, int hosts, int size, int rank, Logger);
  };
  int (*start)(uintptr_t context, uintptr_t* event, Descriptor*);
  int (*stop)(uintptr_t event);
  int (*state)(uintptr_t event, int state, uint64_t* argument);
  int (*finalize)(uintptr_t context);
} Entries;

struct Plugin {
  const Entries* entries;
  int version, mask;
};

const Plugin* gocclLoadPlugin(const char* path, const char** why) {
  void* library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
  *why = library ? "it has none of ncclProfiler_v4, v5 and v6" : dlerror();
  for (int version = 6; library && version >= 4; version--) {
    char symbol[32];
    snprintf(symbol, sizeof symbol, "ncclProfiler_v%d", version);
    const Entries* entries = dlsym(library, symbol);
    Plugin* plugin = entries ? malloc(sizeof *plugin) : NULL;
    if (!plugin) continue;
    *plugin = (Plugin){entries, version, 0};
    return plugin;
  }
  return NULL;
}

int gocclPluginVersion(const Plugin* p) { return p->version; }

int gocclPluginMask(const Plugin* p) { return __atomic_load_n(&p->mask, __ATOMIC_RELAXED); }

static void logForPlugin(int level, unsigned long flags, const char* file, int line, const char* format, ...) {
  char text[1024];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(text, sizeof text, format, arguments);
  va_end(arguments);
  gocclPluginSaid(level, text);
}

int gocclInitPlugin(const Plugin* p, uintptr_t* context, uint64_t id, const char* name, int hosts, int size, int rank) {
  int* mask = (int*)&p->mask;
  if (p->version == 4) return p->entries->init4(context, mask, name, id, hosts, size, rank, logForPlugin);
  return p->entries->init(context, id, mask, name, hosts, size, rank, logForPlugin);
}

uintptr_t gocclStartEvent(const Plugin* p, uintptr_t context, Description in) {
  Descriptor d = {.type = in.type, .parent = in.parent, .rank = in.rank, .room = {0}};
#define SET(member, ...) \
  d.member = (__typeof__(d.member)) { __VA_ARGS__ }
  if (in.type == eventGroupApi) SET(groupApi, false, 1);
  if (in.type == eventCollApi) SET(collApi, in.operation, in.count, in.datatype, in.root, in.stream);
  if (in.type == eventP2pApi) SET(p2pApi, in.operation, in.count, in.datatype, in.stream);
  if (in.type == eventColl) {
    SET(coll, in.seq, in.operation, in.send, in.recv, in.count, in.root, in.datatype, in.parts, 0, in.algorithm,
        in.protocol, in.group);
  }
  if (in.type == eventP2p)
    SET(p2p, in.operation, in.send | in.recv, in.datatype, in.count, in.root, in.parts, in.group);
  if (in.type == eventProxyOp) SET(proxyOp, getpid(), in.channel, in.index, in.parts, in.count, in.sends);
  if (in.type == eventProxyStep) d.step = in.index;
  if (in.type == eventKernelCh) SET(kernelCh, in.index, in.time);
  uintptr_t event = 0;
  return p->entries->start(context, &event, &d) == 0 ? event : 0;
}

void gocclEventState(const Plugin* p, uintptr_t event, int state, uint64_t argument) {
  p->entries->state(event, state, &argument);
}

void gocclStopEvent(const Plugin* p, uintptr_t event) { p->entries->stop(event); }

void gocclFinalizePlugin(const Plugin* p, uintptr_t context) { p->entries->finalize(context); }
