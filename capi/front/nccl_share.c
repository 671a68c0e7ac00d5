/* libnccl.so.2: `goccl run --share-gpu`. LOCAL_RANK exists only in a launcher's workers, so it is rewritten as each of
 * them loads this library, before the program can read it. */
#include <ctype.h>
#include <stdlib.h>
#include <string.h>

__attribute__((constructor)) static void shareGPUs(void) {
  const char *gpus = getenv("GOCCL_SHARE_GPU"), *rank = getenv("LOCAL_RANK");
  if (!gpus || !rank || !isdigit((unsigned char)*rank)) return;
  if (getenv("GOCCL_LOCAL_RANK") && strcmp(rank, "0") == 0) return; /* A worker's own child. */
  unsigned long count = 1;
  for (const char* c = gpus; *c; c++) count += *c == ',';
  for (unsigned long turn = strtoul(rank, NULL, 10) % count; turn > 0; turn--) gpus = strchr(gpus, ',') + 1;
  char* own = strndup(gpus, strcspn(gpus, ","));
  if (own && *own) setenv("CUDA_VISIBLE_DEVICES", own, 1);
  free(own);
  setenv("GOCCL_LOCAL_RANK", rank, 1);
  setenv("LOCAL_RANK", "0", 1);
  /* Lightning demands that nodes times GPUs be the number of ranks. This sets only its default. */
  const char* ranks = getenv("WORLD_SIZE");
  if (ranks) setenv("PL_TRAINER_NUM_NODES", ranks, 0);
}
