/* Wraps the functions of CUDA's driver to which torch and Triton pass a device number. The driver still counts one GPU,
 * so goccl and any statically linked runtime see what is really there. */
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "share_gpu.h"

/* These follow cuda.h. */
enum { success = 0, outOfMemory = 2, notFound = 500, locationIsDevice = 1 };

typedef struct {
  int type, id;
} Location;

typedef struct {
  int type, handleTypes;
  Location location;
  void* windowsMetadata;
  unsigned char flags[8];
} AllocationProperties;

typedef struct {
  Location location;
  int flags;
} Access;

static void* findInDriver(const char* name) { return findInLibrary("libcuda.so.1", name); }

#define REAL(name, ...) CALL_FOUND(findInDriver, notFound, name, __VA_ARGS__)

int cuDeviceGet(int* handle, int device) { return REAL(cuDeviceGet, handle, realDevice(device)); }

int cuDeviceGetAttribute(int* value, int attribute, int device) {
  return REAL(cuDeviceGetAttribute, value, attribute, realDevice(device));
}

int cuDevicePrimaryCtxRetain(void** context, int device) {
  return REAL(cuDevicePrimaryCtxRetain, context, realDevice(device));
}

int cuDevicePrimaryCtxGetState(int device, unsigned* flags, int* active) {
  return REAL(cuDevicePrimaryCtxGetState, realDevice(device), flags, active);
}

static void translate(Location* location) {
  if (location->type == locationIsDevice) location->id = realDevice(location->id);
}

static const AllocationProperties* translated(const AllocationProperties* properties, AllocationProperties* copy) {
  if (!properties) return NULL;
  *copy = *properties;
  translate(&copy->location);
  return copy;
}

int cuMemGetAllocationGranularity(size_t* granularity, const AllocationProperties* properties, int option) {
  AllocationProperties copy;
  return REAL(cuMemGetAllocationGranularity, granularity, translated(properties, &copy), option);
}

int cuMemCreate(uint64_t* handle, size_t size, const AllocationProperties* properties, uint64_t flags) {
  AllocationProperties copy;
  return REAL(cuMemCreate, handle, size, translated(properties, &copy), flags);
}

int cuMemSetAccess(uint64_t address, size_t size, const Access* accesses, size_t count) {
  if (!accesses || count == 0) return REAL(cuMemSetAccess, address, size, accesses, count);
  Access* copies = calloc(count, sizeof *copies);
  if (!copies) return outOfMemory;
  for (size_t i = 0; i < count; i++) {
    copies[i] = accesses[i];
    translate(&copies[i].location);
  }
  const int result = REAL(cuMemSetAccess, address, size, copies, count);
  free(copies);
  return result;
}

/* CUDA's runtime finds the driver's functions through these two, and so does any program that asks the runtime. */
int cuGetProcAddress(const char* name, void** function, int version, uint64_t flags);
int cuGetProcAddress_v2(const char* name, void** function, int version, uint64_t flags, int* status);

static int substitute(int result, const char* name, void** function, int version) {
  if (result != success || deviceNumbers == 0 || !*function) return result;
  /* No other function that is wrapped here has a second version. */
  if (strcmp(name, "cuGetProcAddress") == 0 && version >= 12000) name = "cuGetProcAddress_v2";
  *function = driverWrapper(name) ?: *function;
  return result;
}

int cuGetProcAddress(const char* name, void** function, int version, uint64_t flags) {
  return substitute(REAL(cuGetProcAddress, name, function, version, flags), name, function, version);
}

int cuGetProcAddress_v2(const char* name, void** function, int version, uint64_t flags, int* status) {
  return substitute(REAL(cuGetProcAddress_v2, name, function, version, flags, status), name, function, version);
}

void* driverWrapper(const char* name) {
  RETURN_IF_NAMED(cuDeviceGet)
  RETURN_IF_NAMED(cuDeviceGetAttribute)
  RETURN_IF_NAMED(cuDevicePrimaryCtxRetain)
  RETURN_IF_NAMED(cuDevicePrimaryCtxGetState)
  RETURN_IF_NAMED(cuMemGetAllocationGranularity)
  RETURN_IF_NAMED(cuMemCreate)
  RETURN_IF_NAMED(cuMemSetAccess)
  RETURN_IF_NAMED(cuGetProcAddress)
  RETURN_IF_NAMED(cuGetProcAddress_v2)
  return NULL;
}
