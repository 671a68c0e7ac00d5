/* CUDA memory, through the driver's API. */
#include <dlfcn.h>

#include "worker.h"

enum { kStreamNonBlocking = 1, kScratchWords = 256 };

static struct {
  int (*Init)(unsigned flags);
  int (*GetErrorString)(int result, const char** text);
  int (*DeviceGetCount)(int* count);
  int (*DeviceGet)(int* device, int ordinal);
  int (*DeviceGetName)(char* name, int size, int device);
  int (*DevicePrimaryCtxRetain)(void** context, int device);
  int (*CtxSetCurrent)(void* context);
  int (*StreamCreate)(void** stream, unsigned flags);
  int (*StreamSynchronize)(void* stream);
  int (*MemAlloc_v2)(char** data, size_t bytes);
  int (*MemFree_v2)(char* data);
  int (*MemcpyHtoDAsync_v2)(char* to, const char* from, size_t bytes, void* stream);
  int (*MemcpyDtoHAsync_v2)(char* to, const char* from, size_t bytes, void* stream);
  int (*MemcpyDtoDAsync_v2)(char* to, const char* from, size_t bytes, void* stream);
  int (*MemsetD32Async)(char* to, unsigned value, size_t words, void* stream);
} cu;

static void* stream;
static char* scratch;

static void check(int result, const char* name) {
  if (result == 0) return;
  const char* text = NULL;
  cu.GetErrorString(result, &text);
  fail("%s returned %d: %s", name, result, text ? text : "no message");
}

#define CALL(name, ...) check(cu.name(__VA_ARGS__), "cu" #name)

static char* allocate(size_t bytes) {
  char* data;
  CALL(MemAlloc_v2, &data, bytes);
  return data;
}

static void release(char* data) { CALL(MemFree_v2, data); }

static void finish(void) { CALL(StreamSynchronize, stream); }

static void write_device(char* to, const char* from, size_t bytes) {
  CALL(MemcpyHtoDAsync_v2, to, from, bytes, stream);
  finish();
}

static void read_device(char* to, const char* from, size_t bytes) {
  CALL(MemcpyDtoHAsync_v2, to, from, bytes, stream);
  finish();
}

static void copy(char* to, const char* from, size_t bytes) { CALL(MemcpyDtoDAsync_v2, to, from, bytes, stream); }

static void work(void) { CALL(MemsetD32Async, scratch, 1, kScratchWords, stream); }

Memory cuda_memory(int rank, int* gpus, char* name, int name_size) {
  void* driver = open_library("libcuda.so.1", RTLD_LOCAL);
#define FIND(name) cu.name = need_symbol(driver, "cu" #name)
  FIND(Init);
  FIND(GetErrorString);
  FIND(DeviceGetCount);
  FIND(DeviceGet);
  FIND(DeviceGetName);
  FIND(DevicePrimaryCtxRetain);
  FIND(CtxSetCurrent);
  FIND(StreamCreate);
  FIND(StreamSynchronize);
  FIND(MemAlloc_v2);
  FIND(MemFree_v2);
  FIND(MemcpyHtoDAsync_v2);
  FIND(MemcpyDtoHAsync_v2);
  FIND(MemcpyDtoDAsync_v2);
  FIND(MemsetD32Async);
#undef FIND
  int device;
  void* context;
  CALL(Init, 0);
  CALL(DeviceGetCount, gpus);
  if (*gpus == 0) fail("the CUDA driver sees no GPU");
  CALL(DeviceGet, &device, rank % *gpus);
  CALL(DeviceGetName, name, name_size, device);
  CALL(DevicePrimaryCtxRetain, &context, device);
  CALL(CtxSetCurrent, context);
  CALL(StreamCreate, &stream, kStreamNonBlocking);
  scratch = allocate(kScratchWords * 4);
  return (Memory){allocate, release, write_device, read_device, copy, work, finish, stream};
}
