/* The part of libcuda.so.1 that the benchmark's worker uses, on host memory. It refuses calls without a context. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { kInvalidContext = 201 };

static void* current;

static int copy(void* to, const void* from, size_t bytes, void* stream) {
  return stream ? (memcpy(to, from, bytes), 0) : kInvalidContext;
}

int cuInit(unsigned flags) { return 0; }
int cuGetErrorString(int result, const char** text) { return *text = "refused by the double", 0; }
int cuDeviceGetCount(int* count) { return *count = 1, 0; }
int cuDeviceGet(int* device, int ordinal) { return *device = ordinal; }
int cuDeviceGetName(char* name, int size, int device) { return snprintf(name, size, "double"), 0; }
int cuDevicePrimaryCtxRetain(void** context, int device) { return *context = &current, 0; }
int cuCtxSetCurrent(void* context) { return current = context, 0; }
int cuStreamCreate(void** stream, unsigned flags) { return (*stream = current) ? 0 : kInvalidContext; }
int cuStreamSynchronize(void* stream) { return stream ? 0 : kInvalidContext; }
int cuMemAlloc_v2(void** data, size_t bytes) { return current ? (*data = malloc(bytes), 0) : kInvalidContext; }
int cuMemFree_v2(void* data) { return free(data), 0; }
int cuMemcpyHtoDAsync_v2(void* to, void* from, size_t bytes, void* stream) { return copy(to, from, bytes, stream); }
int cuMemcpyDtoHAsync_v2(void* to, void* from, size_t bytes, void* stream) { return copy(to, from, bytes, stream); }
int cuMemcpyDtoDAsync_v2(void* to, void* from, size_t bytes, void* stream) { return copy(to, from, bytes, stream); }

int cuMemsetD32Async(unsigned* to, unsigned value, size_t words, void* stream) {
  while (words--) to[words] = value;
  return stream ? 0 : kInvalidContext;
}
