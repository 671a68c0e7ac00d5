/* Wraps NVML, to which a program passes the entry of CUDA_VISIBLE_DEVICES that is at its device number. */
#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "share_gpu.h"

/* These follow nvml.h. */
enum { functionNotFound = 13 };
int nvmlDeviceGetHandleByUUID(const char* uuid, void** handle);

static void* findInNVML(const char* name) { return findInLibrary("libnvidia-ml.so.1", name); }

#define REAL(name, ...) CALL_FOUND(findInNVML, functionNotFound, name, __VA_ARGS__)

int nvmlDeviceGetHandleByIndex_v2(unsigned index, void** handle) {
  const char* visible = getenv("CUDA_VISIBLE_DEVICES");
  if (visible && index >= aliasBase && index - aliasBase < (unsigned)deviceNumbers) {
    if (!isdigit((unsigned char)*visible))
      return REAL(nvmlDeviceGetHandleByUUID, strndupa(visible, strcspn(visible, ",")), handle);
    index = strtoul(visible, NULL, 10);
  }
  return REAL(nvmlDeviceGetHandleByIndex_v2, index, handle);
}

void* nvmlWrapper(const char* name) {
  RETURN_IF_NAMED(nvmlDeviceGetHandleByIndex_v2)
  return NULL;
}
