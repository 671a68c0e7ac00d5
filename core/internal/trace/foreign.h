// What NCCL's profiler plugins (versions 4 to 6) and NVTX tools expect, declared from their documented ABIs.
#ifndef GOCCL_TRACE_FOREIGN_H_
#define GOCCL_TRACE_FOREIGN_H_

#include <stddef.h>
#include <stdint.h>

enum {
  eventGroup = 1 << 0,
  eventColl = 1 << 1,
  eventP2p = 1 << 2,
  eventProxyOp = 1 << 3,
  eventProxyStep = 1 << 4,
  eventKernelCh = 1 << 6,
  eventNetPlugin = 1 << 7,
  eventGroupApi = 1 << 8,
  eventCollApi = 1 << 9,
  eventP2pApi = 1 << 10,
  eventKernelLaunch = 1 << 11,
};

enum { stateSendWait = 9, stateRecvWait = 10, stateInProgress = 19, stateKernelChStop = 22 };

// The fields of every kind of event. Pointers are integers, since Go never follows them.
typedef struct {
  int type, rank, root, index, channel, parts, sends;
  uintptr_t parent, group, operation, datatype, algorithm, protocol, send, recv, stream;
  uint64_t seq, count, time;
} Description;

typedef struct Plugin Plugin;

// Returns NULL, and perhaps why, if the file cannot be loaded or is no plugin.
const Plugin* gocclLoadPlugin(const char* path, const char** why);
int gocclPluginVersion(const Plugin*);
// A plugin has one mask for all communicators, and may change it at any time.
int gocclPluginMask(const Plugin*);
// name must outlive the context.
int gocclInitPlugin(const Plugin*, uintptr_t* context, uint64_t id, const char* name, int hosts, int size, int rank);
uintptr_t gocclStartEvent(const Plugin*, uintptr_t context, Description);
void gocclEventState(const Plugin*, uintptr_t event, int state, uint64_t argument);
void gocclStopEvent(const Plugin*, uintptr_t event);
void gocclFinalizePlugin(const Plugin*, uintptr_t context);

// Attaches the tool that NVTX_INJECTION64_PATH names, and reports whether it takes ranges.
int gocclAttachNvtx(void);
uint64_t gocclStartRange(const char* text);
void gocclEndRange(uint64_t range);

#endif
