// The driver's functions, declared from its documented ABI so that building needs no CUDA header.
#ifndef GOCCL_CUDA_SHIM_H_
#define GOCCL_CUDA_SHIM_H_

#include <stddef.h>
#include <stdint.h>

typedef uintptr_t Object;  // any opaque handle
typedef struct {
  char bytes[64];
} IpcHandle;

// CUstreamBatchMemOpParams, as a wait or a write.
typedef struct {
  uint32_t operation;
  uint64_t address, value;
  uint32_t flags;
  uint64_t reserved[2];
} MemOp;

// CUmemAllocationProp and CUmemAccessDesc.
typedef struct {
  int kind, handleKinds, locationKind, device;
  uint64_t unused[2];
} AllocationProperties;
typedef struct {
  int locationKind, device, flags;
} Access;

// X(name, the symbol's version, parameters, arguments). Each returns a CUresult.
#define DRIVER_FUNCTIONS(X)                                                                                        \
  X(Init, , (unsigned flags), (flags))                                                                             \
  X(GetErrorString, , (int code, const char** text), (code, text))                                                 \
  X(DeviceGet, , (int* device, int ordinal), (device, ordinal))                                                    \
  X(DriverGetVersion, , (int* version), (version))                                                                 \
  X(DeviceGetCount, , (int* count), (count))                                                                       \
  X(DeviceGetName, , (char* name, int size, int device), (name, size, device))                                     \
  X(DeviceGetPCIBusId, , (char* id, int size, int device), (id, size, device))                                     \
  X(DeviceCanAccessPeer, , (int* can, int device, int peer), (can, device, peer))                                  \
  X(DeviceGetP2PAttribute, , (int* value, int attribute, int from, int to), (value, attribute, from, to))          \
  X(CtxEnablePeerAccess, , (Object peer, unsigned flags), (peer, flags))                                           \
  X(MemsetD8Async, , (uint64_t at, unsigned char value, size_t bytes, Object stream), (at, value, bytes, stream))  \
  X(DeviceGetAttribute, , (int* value, int attribute, int device), (value, attribute, device))                     \
  X(DeviceGetUuid, _v2, (void* uuid, int device), (uuid, device))                                                  \
  X(DeviceTotalMem, _v2, (size_t* bytes, int device), (bytes, device))                                             \
  X(DevicePrimaryCtxRetain, , (Object * context, int device), (context, device))                                   \
  X(DevicePrimaryCtxRelease, _v2, (int device), (device))                                                          \
  X(CtxPushCurrent, _v2, (Object context), (context))                                                              \
  X(CtxPopCurrent, _v2, (Object * context), (context))                                                             \
  X(CtxGetDevice, , (int* device), (device))                                                                       \
  X(ThreadExchangeStreamCaptureMode, , (int* mode), (mode))                                                        \
  X(PointerGetAttributes, , (unsigned n, const int* names, void** values, uint64_t at), (n, names, values, at))    \
  X(ModuleLoadData, , (Object * module, const char* image), (module, image))                                       \
  X(ModuleGetFunction, , (Object * function, Object module, const char* name), (function, module, name))           \
  X(ModuleUnload, , (Object module), (module))                                                                     \
  X(LaunchKernel, ,                                                                                                \
    (Object f, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz, unsigned shared,      \
     Object stream, void** arguments, void** extra),                                                               \
    (f, gx, gy, gz, bx, by, bz, shared, stream, arguments, extra))                                                 \
  X(StreamBatchMemOp, _v2, (Object stream, unsigned n, MemOp* ops, unsigned flags), (stream, n, ops, flags))       \
  X(MemAlloc, _v2, (uint64_t* at, size_t bytes), (at, bytes))                                                      \
  X(MemcpyAsync, , (uint64_t to, uint64_t from, size_t bytes, Object stream), (to, from, bytes, stream))           \
  X(MemFree, _v2, (uint64_t at), (at))                                                                             \
  X(IpcGetMemHandle, , (IpcHandle * handle, uint64_t at), (handle, at))                                            \
  X(IpcOpenMemHandle, _v2, (uint64_t* at, IpcHandle handle, unsigned flags), (at, handle, flags))                  \
  X(IpcCloseMemHandle, , (uint64_t at), (at))                                                                      \
  X(CtxSynchronize, , (void), ())                                                                                  \
  X(MemGetAddressRange, _v2, (uint64_t* base, size_t* bytes, uint64_t at), (base, bytes, at))                      \
  X(MemGetAllocationGranularity, , (size_t* bytes, const AllocationProperties* p, int option), (bytes, p, option)) \
  X(MemCreate, , (Object * memory, size_t bytes, const AllocationProperties* p, uint64_t flags),                   \
    (memory, bytes, p, flags))                                                                                     \
  X(MemRetainAllocationHandle, , (Object * memory, uint64_t at), (memory, at))                                     \
  X(MemRelease, , (Object memory), (memory))                                                                       \
  X(MemExportToShareableHandle, , (int* fd, Object memory, int kind, uint64_t flags), (fd, memory, kind, flags))   \
  X(MemImportFromShareableHandle, , (Object * memory, intptr_t fd, int kind), (memory, fd, kind))                  \
  X(MemAddressReserve, , (uint64_t* at, size_t bytes, size_t alignment, uint64_t hint, uint64_t flags),            \
    (at, bytes, alignment, hint, flags))                                                                           \
  X(MemAddressFree, , (uint64_t at, size_t bytes), (at, bytes))                                                    \
  X(MemMap, , (uint64_t at, size_t bytes, size_t offset, Object memory, uint64_t flags),                           \
    (at, bytes, offset, memory, flags))                                                                            \
  X(MemUnmap, , (uint64_t at, size_t bytes), (at, bytes))                                                          \
  X(MemSetAccess, , (uint64_t at, size_t bytes, const Access* access, size_t n), (at, bytes, access, n))           \
  X(MemHostRegister, _v2, (void* host, size_t bytes, unsigned flags), (host, bytes, flags))                        \
  X(MemHostGetDevicePointer, _v2, (uint64_t* at, void* host, unsigned flags), (at, host, flags))                   \
  X(MemHostUnregister, , (void* host), (host))                                                                     \
  X(StreamCreate, , (Object * stream, unsigned flags), (stream, flags))                                            \
  X(StreamDestroy, _v2, (Object stream), (stream))                                                                 \
  X(StreamSynchronize, , (Object stream), (stream))                                                                \
  X(StreamGetCtx, , (Object stream, Object * context), (stream, context))                                          \
  X(StreamWaitEvent, , (Object stream, Object event, unsigned flags), (stream, event, flags))                      \
  X(StreamGetCaptureInfo, _v2, (Object stream, int* status, uint64_t* id, Object* graph, void* nodes, size_t* n),  \
    (stream, status, id, graph, nodes, n))                                                                         \
  X(EventCreate, , (Object * event, unsigned flags), (event, flags))                                               \
  X(EventDestroy, _v2, (Object event), (event))                                                                    \
  X(EventRecordWithFlags, , (Object event, Object stream, unsigned flags), (event, stream, flags))                 \
  X(EventQuery, , (Object event), (event))                                                                         \
  X(UserObjectCreate, , (Object * object, void* data, void (*destroy)(void*), unsigned count, unsigned flags),     \
    (object, data, destroy, count, flags))                                                                         \
  X(UserObjectRelease, , (Object object, unsigned count), (object, count))                                         \
  X(GraphRetainUserObject, , (Object graph, Object object, unsigned count, unsigned flags),                        \
    (graph, object, count, flags))

#define DECLARE(name, version, parameters, arguments) int goccl##name parameters;
DRIVER_FUNCTIONS(DECLARE)
#undef DECLARE

// Results travel by value, so that Go need not move them to its heap.
typedef struct {
  int result;
  uint64_t type, id, managed, device, exportable, base, size;
} PointerInfo;

typedef struct {
  int result, status;
  uint64_t id;
  Object graph;
} CaptureInfo;

typedef struct {
  int result, mode;
} Entered;

// Whether some other code has loaded the driver.
int gocclDriverPresent(void);
// Loads the driver. Returns NULL, or why it cannot.
const char* gocclDriverLoad(void);
// Has exit wait for background calls, and refuse later ones. Call it after gocclInit, so that it runs first.
void gocclGuardExit(void);
int gocclExiting(void);

Entered gocclEnter(Object context, int background);
void gocclLeave(int mode, int background);
PointerInfo gocclInspect(uint64_t at);
CaptureInfo gocclCapturing(Object stream);
int gocclLaunch(Object stream, Object function, unsigned x, unsigned y, unsigned threads, void* argument);
int gocclLaunchIn(Object context, Object stream, Object function, unsigned x, unsigned y, unsigned threads,
                  void* argument);
// Sets *gone, which the caller then frees, when the graph and everything made from it is destroyed.
int gocclWatch(Object graph, int** gone);

#endif
