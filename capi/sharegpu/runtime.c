/* Wraps CUDA's runtime, where a program has it as a shared library. A runtime that is linked statically cannot be
 * reached, and refuses to start if the driver shows it one GPU twice. */
#include <dlfcn.h>
#include <link.h>
#include <string.h>

#include "share_gpu.h"

/* These follow driver_types.h. */
enum { success = 0, symbolNotFound = 500 };

typedef struct {
  int type, device; /* The rest is not needed here. */
} PointerAttributes;

/* torch labels each tensor with the answer of cudaGetDevice, so that must be the number that the thread chose. */
static _Thread_local int chosenDevice;

typedef struct {
  const char* paths[4];
  size_t count;
} Runtimes;

static int addRuntime(struct dl_phdr_info* library, size_t size, void* list) {
  (void)size;
  Runtimes* runtimes = list;
  const char* name = basename(library->dlpi_name);
  if (strstr(name, "libcudart") == name && strstr(name, ".so")) runtimes->paths[runtimes->count++] = library->dlpi_name;
  return runtimes->count == sizeof runtimes->paths / sizeof *runtimes->paths;
}

static int newestFirst(const void* a, const void* b) {
  return strverscmp(strstr(basename(*(char* const*)b), ".so"), strstr(basename(*(char* const*)a), ".so"));
}

/* Looks in each runtime that is loaded, since RTLD_NEXT misses one that only a plug-in, such as a Python module, has
 * loaded. The newest that has the function serves all callers. That is right for the only one whose types differ:
 * programs for CUDA 13 call cudaGetDeviceProperties, and those for CUDA 12 call cudaGetDeviceProperties_v2. */
static void* findInRuntime(const char* name) {
  Runtimes runtimes = {0};
  dl_iterate_phdr(addRuntime, &runtimes);
  qsort(runtimes.paths, runtimes.count, sizeof *runtimes.paths, newestFirst);
  for (size_t i = 0; i < runtimes.count; i++) {
    void* function = findInLibrary(runtimes.paths[i], name);
    if (function) return function;
  }
  return realSymbol(RTLD_NEXT, name);
}

#define REAL(name, ...) CALL_FOUND(findInRuntime, symbolNotFound, name, __VA_ARGS__)

int cudaGetDeviceCount(int* count) {
  const int result = REAL(cudaGetDeviceCount, count);
  if (result == success && deviceNumbers > 0) *count = deviceNumbers;
  return result;
}

int cudaSetDevice(int device) {
  const int result = REAL(cudaSetDevice, realDevice(device));
  if (result == success) chosenDevice = device;
  return result;
}

int cudaGetDevice(int* device) {
  const int result = REAL(cudaGetDevice, device);
  if (result == success && isDeviceNumber(*device)) *device = chosenDevice;
  return result;
}

int cudaPointerGetAttributes(PointerAttributes* attributes, const void* pointer) {
  const int result = REAL(cudaPointerGetAttributes, attributes, pointer);
  if (result == success && isDeviceNumber(attributes->device)) attributes->device = chosenDevice;
  return result;
}

int cudaDeviceCanAccessPeer(int* can, int device, int peer) {
  return REAL(cudaDeviceCanAccessPeer, can, realDevice(device), realDevice(peer));
}

int cudaMemcpyPeer(void* to, int toDevice, const void* from, int fromDevice, size_t size) {
  return REAL(cudaMemcpyPeer, to, realDevice(toDevice), from, realDevice(fromDevice), size);
}

int cudaMemcpyPeerAsync(void* to, int toDevice, const void* from, int fromDevice, size_t size, void* stream) {
  return REAL(cudaMemcpyPeerAsync, to, realDevice(toDevice), from, realDevice(fromDevice), size, stream);
}

/* Each of these takes one device number, and returns none. */
#define WITH_ONE_DEVICE(X)                                                                                           \
  X(cudaInitDevice, (int device, unsigned deviceFlags, unsigned flags), device, deviceFlags, flags)                  \
  X(cudaGetDeviceProperties, (void* properties, int device), properties, device)                                     \
  X(cudaGetDeviceProperties_v2, (void* properties, int device), properties, device)                                  \
  X(cudaDeviceGetAttribute, (int* value, int attribute, int device), value, attribute, device)                       \
  X(cudaDeviceGetPCIBusId, (char* id, int length, int device), id, length, device)                                   \
  X(cudaDeviceGetDefaultMemPool, (void** pool, int device), pool, device)                                            \
  X(cudaDeviceGetMemPool, (void** pool, int device), pool, device)                                                   \
  X(cudaDeviceSetMemPool, (int device, void* pool), device, pool)                                                    \
  X(cudaDeviceGetGraphMemAttribute, (int device, int attribute, void* value), device, attribute, value)              \
  X(cudaDeviceSetGraphMemAttribute, (int device, int attribute, void* value), device, attribute, value)              \
  X(cudaDeviceGraphMemTrim, (int device), device)                                                                    \
  X(cudaKernelSetAttributeForDevice, (void* kernel, int attribute, int value, int device), kernel, attribute, value, \
    device)

#define DEFINE(name, parameters, ...) \
  int name parameters {               \
    device = realDevice(device);      \
    return REAL(name, __VA_ARGS__);   \
  }
WITH_ONE_DEVICE(DEFINE)

void* runtimeWrapper(const char* name) {
  RETURN_IF_NAMED(cudaGetDeviceCount)
  RETURN_IF_NAMED(cudaSetDevice)
  RETURN_IF_NAMED(cudaGetDevice)
  RETURN_IF_NAMED(cudaPointerGetAttributes)
  RETURN_IF_NAMED(cudaDeviceCanAccessPeer)
  RETURN_IF_NAMED(cudaMemcpyPeer)
  RETURN_IF_NAMED(cudaMemcpyPeerAsync)
  WITH_ONE_DEVICE(RETURN_IF_NAMED)
  return NULL;
}
