// A kernel that is compiled with the device headers of NCCL 2.28.9 waits for a rank that has exited.
// Usage: nvidia_lost_peer barrier|exchange|nothing synchronise|abort|destroy
// With `destroy` no rank is lost: rank 1 is only late, and both destroy the communicator while their kernels run.
#include <cuda_runtime.h>
#include <nccl.h>
#include <nccl_device.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>

#define OK(call) \
  if ((int)(call) != 0) std::printf("line %d: %s\n", __LINE__, ncclGetLastError(nullptr)), std::exit(1)

__global__ void waitInBarrier(ncclDevComm c) {
  ncclLsaBarrierSession<ncclCoopCta> barrier(ncclCoopCta(), c, ncclTeamTagLsa(), 0);
  barrier.sync(ncclCoopCta(), cuda::memory_order_acq_rel);
}

__global__ void waitInExchange(ncclDevComm c, ncclLLA2AHandle handle, int* result) {
  ncclLLA2ASession<ncclCoopCta> exchange(ncclCoopCta(), c, ncclTeamLsa(c), handle, 0, 2);
  exchange.bcast(c.rank, c.rank);
  *result = exchange.recv<int>(1);
  exchange.endEpoch(ncclCoopCta());
}

int main(int, char** argv) {
  ncclUniqueId id;
  OK(ncclGetUniqueId(&id));
  const int rank = fork() == 0;
  ncclComm_t comm;
  int* result;
  OK(cudaMalloc(&result, sizeof *result));
  OK(ncclCommInitRank(&comm, 2, id, rank));

  ncclLLA2AHandle handle;
  ncclDevResourceRequirements exchanges;
  OK(ncclLLA2ACreateRequirement(1, ncclLLA2ACalcSlots(2, sizeof(int)), &handle, &exchanges));
  ncclDevCommRequirements needs = {};
  needs.lsaBarrierCount = 1;
  needs.resourceRequirementsList = &exchanges;
  ncclDevComm device;
  OK(ncclDevCommCreate(comm, &needs, &device));
  const bool destroys = !std::strcmp(argv[2], "destroy");
  if (rank == 1) sleep(1);
  if (rank == 1 && !destroys) _exit(0);

  if (!std::strcmp(argv[1], "barrier")) waitInBarrier<<<1, 1>>>(device);
  if (!std::strcmp(argv[1], "exchange")) waitInExchange<<<1, 1>>>(device, handle, result);
  if (!std::strcmp(argv[1], "nothing")) sleep(4);
  if (!std::strcmp(argv[2], "abort")) {
    sleep(2);
    ncclCommAbort(comm);
  }
  if (destroys) OK(ncclCommDestroy(comm));
  std::printf("the synchronisation %s\n", cudaDeviceSynchronize() == cudaSuccess ? "succeeded" : "failed");
}
