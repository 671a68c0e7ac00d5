/* The part of libcuda.so.1 that the benchmark's worker uses, on host memory. It refuses calls without a context. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { kInvalidContext = 201 };

static void* current;

static int copy(void* to, const void* from, size_t bytes, void* stream) {
  if (!stream) return kInvalidContext;
  memcpy(to, from, bytes);
  return 0;
}

int cuInit(unsigned flags) { return 0; }
int cuGetErrorString(int result, const char** text) {
  *text = "refused by the double";
  return 0;
}
int cuDeviceGetCount(int* count) {
  *count = 1;
  return 0;
}
int cuDeviceGet(int* device, int ordinal) {
  *device = ordinal;
  return ordinal;
}
int cuDeviceGetName(char* name, int size, int device) {
  snprintf(name, size, "double");
  return 0;
}
int cuDevicePrimaryCtxRetain(void** context, int device) {
  *context = &current;
  return 0;
}
int cuCtxSetCurrent(void* context) {
  current = context;
  return 0;
}
int cuStreamCreate(void** stream, unsigned flags) {
  *stream = current;
  return current ? 0 : kInvalidContext;
}
int cuStreamSynchronize(void* stream) { return stream ? 0 : kInvalidContext; }
int cuMemAlloc_v2(void** data, size_t bytes) {
  if (!current) return kInvalidContext;
  *data = malloc(bytes);
  return 0;
}
int cuMemFree_v2(void* data) {
  free(data);
  return 0;
}
int cuMemcpyHtoDAsync_v2(void* to, void* from, size_t bytes, void* stream) { return copy(to, from, bytes, stream); }
int cuMemcpyDtoHAsync_v2(void* to, void* from, size_t bytes, void* stream) { return copy(to, from, bytes, stream); }
int cuMemcpyDtoDAsync_v2(void* to, void* from, size_t bytes, void* stream) { return copy(to, from, bytes, stream); }

int cuMemsetD32Async(unsigned* to, unsigned value, size_t words, void* stream) {
  for (size_t i = 0; i < words; i++) to[i] = value;
  return stream ? 0 : kInvalidContext;
}
