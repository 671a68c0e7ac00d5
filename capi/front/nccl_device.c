/* libnccl.so.2: the host's side of the device API, for programs that were compiled with the headers of NCCL 2.28.9. */
#include <limits.h>
#include <string.h>

#include "nccl_front.h"

/* Later releases begin their requirements with a size, a magic number and a version. That number is odd, so it cannot
 * be half of the pointer that 2.28.9 has there. */
static Status checkLayout(const void* requirements) {
  unsigned header[4];
  memcpy(header, requirements, sizeof header);
  if (header[2] != NCCL_API_MAGIC) return 0;
  return fail(gocclInvalidUsage,
              "this program was compiled with the device API of NCCL %u.%u.%u; goccl has only that of 2.28.9, and its "
              "own in goccl_device.h",
              header[3] / 10000, header[3] / 100 % 100, header[3] % 100);
}

NCCL_API(ncclResult_t, ncclDevCommCreate, ncclComm_t comm, const NcclRequirements* requirements, void* out) {
  if (!requirements || !out) {
    return recordInGroup(isNull(out ? "the pointer to the requirements" : "the pointer for the device communicator"));
  }
  const Status refusal = checkLayout(requirements);
  if (refusal) return recordInGroup(refusal);
  return recordInGroup(
      WITH_HANDLE(ncclDevCommCreate(openGroup(), handleOf(comm), (NcclRequirements*)requirements, out)));
}

NCCL_API(ncclResult_t, ncclDevCommDestroy, ncclComm_t comm, const void* device) {
  if (!device) return record(isNull("the device communicator"));
  uint64_t key;
  memcpy(&key, (const char*)device + ncclResourceWindowAt, sizeof key);
  return record(WITH_HANDLE(deviceCommDestroy(handleOf(comm), key)));
}

/* Finds the team of all ranks, and the team whose memory this rank can address (LSA). After an error both are empty. */
static void teamsOf(ncclComm_t comm, NcclTeam* world, NcclTeam* lsa) {
  *world = *lsa = (NcclTeam){.stride = 1};
  Status status = WITH_HANDLE(commTeam(handleOf(comm), &lsa->rank, &lsa->size));
  if (!status) status = WITH_HANDLE(commRank(handleOf(comm), &world->rank, &world->size));
  const ncclResult_t result = record(status);
  if (result != ncclSuccess) *world = *lsa = (NcclTeam){0};
}

NCCL_API(NcclTeam, ncclTeamWorld, ncclComm_t comm) {
  NcclTeam world, lsa;
  teamsOf(comm, &world, &lsa);
  return world;
}

NCCL_API(NcclTeam, ncclTeamLsa, ncclComm_t comm) {
  NcclTeam world, lsa;
  teamsOf(comm, &world, &lsa);
  return lsa;
}

NCCL_API(NcclTeam, ncclTeamRail, ncclComm_t comm) {
  NcclTeam world, lsa;
  teamsOf(comm, &world, &lsa);
  return lsa.size ? (NcclTeam){world.size / lsa.size, world.rank / lsa.size, lsa.size} : lsa;
}

static int rankIn(NcclTeam outer, NcclTeam team, int rank) {
  return outer.size ? outer.rank + (rank - team.rank) * team.stride : -1;
}

NCCL_API(int, ncclTeamRankToWorld, ncclComm_t comm, NcclTeam team, int rank) {
  return rankIn(pncclTeamWorld(comm), team, rank);
}

NCCL_API(int, ncclTeamRankToLsa, ncclComm_t comm, NcclTeam team, int rank) {
  return rankIn(pncclTeamLsa(comm), team, rank);
}

NCCL_API(ncclResult_t, ncclGetLsaDevicePointer, ncclWindow_t window, size_t offset, int teamRank, void** address) {
  return record(WITH_HANDLE(windowPointer((uintptr_t)window, teamRank, false, offset, address)));
}

NCCL_API(ncclResult_t, ncclGetPeerDevicePointer, ncclWindow_t window, size_t offset, int peer, void** address) {
  return record(WITH_HANDLE(windowPointer((uintptr_t)window, peer, true, offset, address)));
}

static ncclResult_t require(bool countsAreGood, size_t bytes, int count, NcclResourceHandle* handle,
                            NcclResource* out) {
  if (!handle || !out) return record(isNull("the pointer for the handle or the requirement"));
  if (!countsAreGood) return record(fail(gocclInvalidArgument, "a count in a requirement is negative or too large"));
  handle->count = count;
  *out = (NcclResource){.bytes = bytes, .alignment = 16, .place = &handle->place};
  return ncclSuccess;
}

NCCL_API(ncclResult_t, ncclLsaBarrierCreateRequirement, NcclTeam team, int barriers, NcclResourceHandle* handle,
         NcclResource* out) {
  return require(team.size > 0 && barriers >= 0, ncclBarrierBytes(barriers, team.size), barriers, handle, out);
}

NCCL_API(int, ncclLLA2ACalcSlots, int elements, int elementBytes) {
  const long long slots = elements * ((elementBytes + 7LL) / 8);
  return elements < 0 || elementBytes < 0 || slots > INT_MAX ? -1 : (int)slots;
}

NCCL_API(ncclResult_t, ncclLLA2ACreateRequirement, int blocks, int slots, NcclResourceHandle* handle,
         NcclResource* out) {
  const size_t lines = blocks * (1 + 2 * (size_t)slots);
  return require(blocks >= 0 && slots >= 0 && lines <= UINT_MAX, 16 * lines, slots, handle, out);
}
