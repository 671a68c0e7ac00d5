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
  static atomic_ullong absentAt; /* A failing dlopen searches the disk, so it waits for some library to be loaded. */
  static atomic_long lookedAt;   /* Looking takes a lock. Loading the driver and allocating from it takes many ticks. */
  if (loaded) return true;
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
  const long tick = now.tv_sec * 1000000000 + now.tv_nsec;
  if (tick == lookedAt) return false;
  unsigned long long loads = 0;
  dl_iterate_phdr(countLoads, &loads);
  if (loads != absentAt && dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD)) return loaded = true;
  absentAt = loads;
  lookedAt = tick;
  return false;
}
