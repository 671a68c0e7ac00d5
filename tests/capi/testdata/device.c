/* What the device API does and refuses with no GPU. */
#include <dlfcn.h>
#include <stdlib.h>

#include "../../../capi/include/goccl_device.h"
#include "../../../capi/nccl_device.h"
#include "harness.h"

#define NCCL(type, name, ...) type (*name)(__VA_ARGS__) = dlsym(RTLD_DEFAULT, #name)

static void teamsOnTwoHosts(void) {
  NCCL(NcclTeam, ncclTeamWorld, ncclComm_t);
  NCCL(NcclTeam, ncclTeamLsa, ncclComm_t);
  NCCL(NcclTeam, ncclTeamRail, ncclComm_t);
  NCCL(int, ncclTeamRankToWorld, ncclComm_t, NcclTeam, int);
  NCCL(int, ncclTeamRankToLsa, ncclComm_t, NcclTeam, int);
  NCCL(int, ncclDevCommCreate, ncclComm_t, const void*, void*);
  setenv("NCCL_HOSTID", rank < 2 ? "a" : "b", 1);
  ncclComm_t comm = joinNccl();
  const NcclTeam world = ncclTeamWorld(comm), lsa = ncclTeamLsa(comm), rail = ncclTeamRail(comm);
  CHECK(world.size == 4 && world.rank == rank && world.stride == 1);
  CHECK(lsa.size == 2 && lsa.rank == rank % 2 && lsa.stride == 1);
  CHECK(rail.size == 2 && rail.rank == rank / 2 && rail.stride == 2);
  EQUAL(ncclTeamRankToWorld(comm, rail, 1), 2 + rank % 2);
  EQUAL(ncclTeamRankToLsa(comm, world, rank ^ 1), 1 - rank % 2);
  char device[200];
  FAILS(ncclDevCommCreate(comm, &(NcclRequirements){.ginBarriers = 1}, device), ncclInvalidUsage, "GIN");
  OK(ncclCommDestroy(comm));
  CHECK(ncclTeamLsa(comm).size == 0 && ncclTeamRankToWorld(comm, rail, 0) == -1);
}

SCENARIO(teamsFollowHosts) { runRanks(4, teamsOnTwoHosts); }

SCENARIO(whatTheDeviceAPILacksIsRefused) {
  NCCL(int, ncclDevCommCreate, ncclComm_t, const void*, void*);
  NCCL(int, ncclDevCommDestroy, ncclComm_t, const void*);
  NCCL(int, ncclGetLsaDevicePointer, ncclWindow_t, size_t, int, void**);
  ncclComm_t comm;
  ncclWindow_t window;
  char device[256] = {0};
  void* address;
  OK(ncclCommInitAll(&comm, 1, NULL));
  FAILS(ncclDevCommCreate(comm, ((unsigned[24]){96, 0, 0xcafebeef, 23007}), device), ncclInvalidUsage, "NCCL 2.30.7");
  FAILS(ncclDevCommCreate(comm, &(NcclRequirements){.multimem = true}, device), ncclInvalidUsage, "multimem");
  FAILS(ncclDevCommCreate(comm, &(NcclRequirements){.teams = &(NcclTeamRequirement){.multimem = true}}, device),
        ncclInvalidUsage, "multimem");
  FAILS(ncclDevCommCreate(comm, &(NcclRequirements){.ginSignals = 1}, device), ncclInvalidUsage, "GIN");
  FAILS(ncclDevCommCreate(comm, &(NcclRequirements){.lsaBarriers = -1}, device), ncclInvalidArgument, "negative");
  FAILS(ncclDevCommCreate(comm, &(NcclRequirements){.resources = &(NcclResource){.alignment = 384}}, device),
        ncclInvalidArgument, "power of two");
  FAILS(ncclDevCommCreate(comm, NULL, device), ncclInvalidArgument, "NULL");
  FAILS(ncclDevCommDestroy(comm, device), ncclInvalidArgument, "not one of");
  OK(ncclCommWindowRegister(comm, device, sizeof device, &window, 0));
  FAILS(ncclGetLsaDevicePointer(window, 0, 0, &address), ncclInvalidArgument, "not CUDA memory");
  gocclComm own;
  OK(gocclCommInitFromEnv(&own, NULL));
  FAILS(gocclDeviceCommCreate((gocclDeviceComm*)device, own, &(gocclDeviceRequirements){0}, (gocclInterrupt){0}),
        gocclInvalidArgument, "GOCCL_DEVICE_LAYOUT");
  FAILS(gocclMemFree(device), gocclInvalidArgument, "not memory that goccl has allocated");
  OK(ncclCommDestroy(comm));
  OK(ncclDevCommDestroy(comm, device));
  OK(gocclCommDestroy(own));
}
