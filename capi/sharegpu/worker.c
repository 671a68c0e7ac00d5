/* Gives each of a launcher's workers a GPU. LOCAL_RANK exists only in the workers, so that is done as each of them
 * loads this library, before its program starts. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "share_gpu.h"

/* Sets a variable by changing its entry in place. setenv would not do in bash, which has its own, and later
 * overwrites such changes from the array that it was started with. */
static void replace(const char* name, const char* value) {
  for (char** entry = environ; *entry; entry++) {
    char* text;
    if (strncmp(*entry, name, strlen(name)) == 0 && (*entry)[strlen(name)] == '=' &&
        asprintf(&text, "%s=%s", name, value) >= 0) {
      *entry = text;
      return;
    }
  }
  setenv(name, value, 1);
}

/* Makes the worker's GPU the only visible one, and lists an alias of it for each further device number. The workers
 * take the GPUs of the list in turn. */
static void showOwnGPU(const char* gpus, int worker, int numbers) {
  int count = 1;
  for (const char* c = gpus; *c; c++) count += *c == ',';
  for (int turn = worker % count; turn > 0; turn--) gpus = strchr(gpus, ',') + 1;
  char* visible;
  size_t length;
  FILE* list = *gpus ? open_memstream(&visible, &length) : NULL;
  if (!list) return;
  fwrite(gpus, 1, strcspn(gpus, ","), list);
  for (int number = 1; number < numbers; number++) fprintf(list, ",%d", aliasBase + number);
  if (fclose(list) == 0) replace("CUDA_VISIBLE_DEVICES", visible);
  free(visible);
}

__attribute__((constructor)) static void shareGPUs(void) {
  /* Everything is read first: once a variable has been set in bash, its getenv no longer finds the others. */
  const char* gpus = getenv("GOCCL_SHARE_GPU");
  const int worker = numberIn("LOCAL_RANK"), parent = numberIn("GOCCL_LOCAL_RANK");
  const bool localRankZero = getenv("GOCCL_LOCAL_RANK_ZERO");
  const int numbers = localRankZero ? 1 : numberIn("LOCAL_WORLD_SIZE");
  if (!gpus || worker < 0) return;
  /* A worker's child keeps the GPU that it inherits, also if the worker's LOCAL_RANK has been set to 0. */
  if (parent >= 0 && (worker == parent || worker == 0)) return;
  replace("GOCCL_LOCAL_RANK", getenv("LOCAL_RANK"));
  showOwnGPU(gpus, worker, numbers);
  if (localRankZero) replace("LOCAL_RANK", "0");
}
