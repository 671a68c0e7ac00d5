/* The structures of NCCL 2.28.9's device API that its host functions take. Programs get them from NVIDIA's headers. */
#ifndef GOCCL_NCCL_DEVICE_H_
#define GOCCL_NCCL_DEVICE_H_

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct {
  int size, rank, stride;
} NcclTeam;

/* A barrier's, or a low-latency all-to-all's. */
typedef struct {
  uint32_t place; /* In units of ncclResourceUnit bytes. */
  int count;
} NcclResourceHandle;

enum { ncclResourceUnit = 128, ncclResourceWindowAt = 32 };

typedef struct NcclResource {
  const struct NcclResource* next;
  size_t bytes, alignment;
  uint32_t* place;
  int ginSignals, ginCounters;
  uint32_t *firstGinSignal, *firstGinCounter;
} NcclResource;

typedef struct NcclTeamRequirement {
  const struct NcclTeamRequirement* next;
  NcclTeam team;
  bool multimem;
  void* multimemHandle;
} NcclTeamRequirement;

typedef struct {
  const NcclResource* resources;
  const NcclTeamRequirement* teams;
  bool multimem;
  int barriers, lsaBarriers, ginBarriers;
  int exchanges, slots; /* NCCL gives no handle for these. */
  bool forceGin;
  int ginContexts, ginSignals, ginCounters;
} NcclRequirements;

static inline size_t ncclBarrierBytes(size_t barriers, size_t teamSize) { return 4 * barriers * (3 + teamSize); }

#endif
