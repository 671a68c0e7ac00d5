/* Counts a worker's device numbers as it starts, since its program may change the environment. */
#include "share_gpu.h"

int deviceNumbers;

__attribute__((constructor)) static void countDeviceNumbers(void) {
  const int worker = numberIn("LOCAL_RANK"), workers = numberIn("LOCAL_WORLD_SIZE");
  if (worker >= 0) deviceNumbers = workers > worker ? workers : worker + 1;
}
