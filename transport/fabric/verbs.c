/* What libfabric does not tell of an adapter, from the library under it. */
#include <dlfcn.h>
#include <string.h>

#include "shim.h"

/* struct ibv_device_attr, whose layout is fixed. */
typedef struct {
  char before[132];
  int longestQueue; /* max_cqe */
  uint64_t rest[32];
} DeviceAttributes;

int verbsLongestQueue(const char* adapter) {
  void* library = dlopen("libibverbs.so.1", RTLD_LAZY | RTLD_LOCAL);
  if (!library) return 0;
  void** (*list)(int*) = dlsym(library, "ibv_get_device_list");
  void (*freeList)(void**) = dlsym(library, "ibv_free_device_list");
  const char* (*nameOf)(void*) = dlsym(library, "ibv_get_device_name");
  void* (*openDevice)(void*) = dlsym(library, "ibv_open_device");
  int (*query)(void*, DeviceAttributes*) = dlsym(library, "ibv_query_device");
  int (*closeDevice)(void*) = dlsym(library, "ibv_close_device");
  void** devices = list && freeList && nameOf && openDevice && query && closeDevice ? list(NULL) : NULL;
  if (!devices) return 0;
  int longest = 0;
  for (void** device = devices; *device; device++) {
    void* context = strcmp(nameOf(*device), adapter) == 0 ? openDevice(*device) : NULL;
    if (!context) continue;
    DeviceAttributes attributes;
    if (query(context, &attributes) == 0) longest = attributes.longestQueue;
    closeDevice(context);
  }
  freeList(devices);
  return longest;
}
