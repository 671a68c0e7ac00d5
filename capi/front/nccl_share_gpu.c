/* libnccl.so.2: `goccl run --share-gpu`. LOCAL_RANK exists only in a launcher's workers, so it is rewritten as each of
 * them loads this library, before the program can read it. */
#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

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

__attribute__((constructor)) static void shareGPUs(void) {
  const char *gpus = getenv("GOCCL_SHARE_GPU"), *rank = getenv("LOCAL_RANK");
  if (!gpus || !rank || !isdigit((unsigned char)*rank)) return;
  if (getenv("GOCCL_LOCAL_RANK") && strcmp(rank, "0") == 0) return; /* A worker's own child. */
  unsigned long count = 1;
  for (const char* c = gpus; *c; c++) count += *c == ',';
  for (unsigned long turn = strtoul(rank, NULL, 10) % count; turn > 0; turn--) gpus = strchr(gpus, ',') + 1;
  char* own = strndup(gpus, strcspn(gpus, ","));
  const char* ranks = getenv("WORLD_SIZE");
  replace("LOCAL_RANK", "0");
  replace("GOCCL_LOCAL_RANK", rank);
  if (own && *own) {
    replace("CUDA_VISIBLE_DEVICES", own);
    /* Lightning demands that nodes times GPUs be the number of ranks. This sets only its default. */
    if (ranks && !getenv("PL_TRAINER_NUM_NODES")) replace("PL_TRAINER_NUM_NODES", ranks);
  }
  free(own);
}
