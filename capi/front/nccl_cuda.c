/* libnccl.so.2: the few calls that are just the CUDA driver's, made on the caller's thread and in its context. */
#include <dlfcn.h>
#include <search.h>

#include "nccl_front.h"

enum { noDriver = -1 };

/* Calls a function of the driver, whose parameters are given in parentheses. */
#define CU(name, parameters, ...)                                       \
  ({                                                                    \
    void* driver_ = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);    \
    int(*function_) parameters = driver_ ? dlsym(driver_, name) : NULL; \
    function_ ? function_(__VA_ARGS__) : noDriver;                      \
  })

static Status checked(const char* what, int result) {
  if (result == noDriver) return fail(gocclInvalidArgument, "%s needs the CUDA driver, which is not loaded", what);
  return result ? fail(gocclCudaError, "%s failed with CUDA error %d", what, result) : 0;
}

int currentDevice(void) {
  int device = 0;
  return driverIsLoaded() && CU("cuCtxGetDevice", (int*), &device) == 0 ? device : 0;
}

Status recordEvent(cudaEvent_t event, cudaStream_t stream) {
  return checked("recording an event", CU("cuEventRecord", (cudaEvent_t, cudaStream_t), event, stream));
}

/* Gives the thread a context if it has none, as CUDA's runtime would. Returns false if there is no GPU. */
static bool useGPU(void) {
  void* context = NULL;
  if (!dlopen("libcuda.so.1", RTLD_LAZY) || CU("cuInit", (unsigned), 0) != 0) return false;
  if (CU("cuCtxGetCurrent", (void**), &context) == 0 && context) return true;
  return CU("cuDevicePrimaryCtxRetain", (void**, int), &context, 0) == 0 &&
         CU("cuCtxSetCurrent", (void*), context) == 0;
}

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static void* onHost; /* A tree of the host memory that has been given out. */

static int byAddress(const void* a, const void* b) { return (a > b) - (a < b); }

static void lockTree(void) { pthread_mutex_lock(&lock); }
static void unlockTree(void) { pthread_mutex_unlock(&lock); }
__attribute__((constructor)) static void guardForks(void) { pthread_atfork(lockTree, unlockTree, unlockTree); }

NCCL_API(ncclResult_t, ncclMemAlloc, void** memory, size_t size) {
  if (!memory) return record(isNull("the pointer for the memory"));
  *memory = NULL;
  if (size == 0) return ncclSuccess;
  if (useGPU()) return record(WITH_CORE(memAlloc(memory, size)));
  const Status status = WITH_CORE(hostAlloc(memory, size));
  if (status) return record(status);
  lockTree();
  const bool tracked = tsearch(*memory, &onHost, byAddress);
  unlockTree();
  if (tracked) return ncclSuccess;
  freeStatus(WITH_HANDLE(hostFree(*memory)));
  *memory = NULL;
  return record(OUT_OF_MEMORY);
}

NCCL_API(ncclResult_t, ncclMemFree, void* memory) {
  if (!memory) return ncclSuccess;
  lockTree();
  const bool ours = tdelete(memory, &onHost, byAddress);
  unlockTree();
  if (ours) {
    freeStatus(WITH_HANDLE(hostFree(memory))); /* It fails only in a forked child, which must leave the pages alone. */
    return ncclSuccess;
  }
  if (!driverIsLoaded()) return record(fail(gocclInvalidArgument, "%p did not come from ncclMemAlloc", memory));
  return record(WITH_CORE(memFree(memory)));
}
