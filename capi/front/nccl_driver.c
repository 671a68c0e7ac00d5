/* libnccl.so.2: a process with no CUDA driver has only host memory. Asking here saves each call a trip from Go to C. */
#include <dlfcn.h>
#include <link.h>
#include <time.h>

#include "nccl_front.h"

static int countLoads(struct dl_phdr_info* info, size_t size, void* loads) {
  (void)size;
  *(unsigned long long*)loads = info->dlpi_adds;
  return 1;
}

bool driverIsLoaded(void) {
  static atomic_bool loaded;
  /* The number of loads when the driver was last absent. A dlopen that fails searches the disk, so it is tried again
   * only after another library has been loaded. */
  static atomic_ullong absentAt;
  if (loaded) return true;
  unsigned long long loads = 0;
  dl_iterate_phdr(countLoads, &loads);
  if (loads == absentAt) return false;
  const void* driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
  if (driver) {
    loaded = true;
    return true;
  }
  absentAt = loads;
  return false;
}

/* A cheaper driverIsLoaded, which takes the dynamic loader's lock. It trusts a "no" for one tick of the coarse
 * clock, since a driver cannot be loaded, start and give out memory in so short a time. */
bool mayBeOnGPU(void) {
  static atomic_llong absentAt = -1;
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
  const long long tick = now.tv_sec * 1000000000LL + now.tv_nsec;
  if (tick == absentAt) return false;
  if (driverIsLoaded()) return true;
  absentAt = tick;
  return false;
}
