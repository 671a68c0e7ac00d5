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
  if (loaded) return true;
  unsigned long long loads = 0;
  dl_iterate_phdr(countLoads, &loads);
  if (loads == absentAt) return false;
  if (dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD)) return loaded = true;
  absentAt = loads;
  return false;
}

/* Asking takes the loader's lock. No driver is loaded, starts and gives out memory within one tick of the coarse clock.
 */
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
