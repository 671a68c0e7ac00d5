// Checks capi/nccl_device.h against NVIDIA's headers, and prints what nccl.go must agree with.
#include <cstdio>

#include "../../../../../capi/nccl_device.h"
#include "nccl_device/impl/comm__types.h"

#define SAME(Ours, our, Theirs, their)                                                                          \
  static_assert(offsetof(Ours, our) == offsetof(Theirs, their) && sizeof(Ours::our) == sizeof(Theirs::their) && \
                sizeof(Ours) == sizeof(Theirs))
#define REQUIREMENT(our, their) SAME(NcclRequirements, our, ncclDevCommRequirements, their)
#define RESOURCE(our, their) SAME(NcclResource, our, ncclDevResourceRequirements, their)

REQUIREMENT(resources, resourceRequirementsList);
REQUIREMENT(teams, teamRequirementsList);
REQUIREMENT(multimem, lsaMultimem);
REQUIREMENT(barriers, barrierCount);
REQUIREMENT(lsaBarriers, lsaBarrierCount);
REQUIREMENT(ginBarriers, railGinBarrierCount);
REQUIREMENT(forceGin, ginForceEnable);
REQUIREMENT(ginSignals, ginSignalCount);
REQUIREMENT(ginCounters, ginCounterCount);
RESOURCE(next, next);
RESOURCE(bytes, bufferSize);
RESOURCE(alignment, bufferAlign);
RESOURCE(place, outBufferHandle);
RESOURCE(ginSignals, ginSignalCount);
RESOURCE(ginCounters, ginCounterCount);
SAME(NcclTeamRequirement, next, ncclTeamRequirements, next);
SAME(NcclTeamRequirement, multimem, ncclTeamRequirements, multimem);
SAME(NcclTeam, size, ncclTeam, nRanks);
SAME(NcclTeam, rank, ncclTeam, rank);
SAME(NcclResourceHandle, count, ncclLsaBarrierHandle, nBarriers);
SAME(NcclResourceHandle, count, ncclLLA2AHandle, nSlots);
static_assert(offsetof(ncclDevComm, resourceWindow) == ncclResourceWindowAt);

template <typename... Numbers>
static void line(Numbers... numbers) {
  (std::printf("%zu ", (size_t)numbers), ...);
}

int main() {
  using W = ncclWindow_vidmem;
  using C = ncclDevComm;
  using T = ncclDevCommWindowTable;
  line(sizeof(W), offsetof(W, lsaFlatBase), offsetof(W, lsaRank), offsetof(W, worldRank), offsetof(W, stride4G));
  line(sizeof(C), offsetof(C, rank), offsetof(C, nRanks), offsetof(C, nRanks_rcp32), offsetof(C, lsaRank),
       offsetof(C, lsaSize), offsetof(C, lsaSize_rcp32), offsetof(C, windowTable), offsetof(C, resourceWindow),
       offsetof(C, resourceWindow_inlined), offsetof(C, lsaBarrier.bufHandle), offsetof(C, lsaBarrier.nBarriers));
  line(sizeof(T), offsetof(T, next), sizeof(T::Entry), offsetof(T::Entry, size), offsetof(T::Entry, window));
  for (int n = 1; n <= 70; n++) line(nccl::utility::idivRcp32(n));
}
