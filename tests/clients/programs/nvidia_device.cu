// Kernels that are compiled with the device headers of NCCL 2.28.9, with one thread driving three ranks on one GPU.
#include <nccl.h>
#include <nccl_device.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>

// These came with 2.29.
extern "C" ncclResult_t ncclGetLsaDevicePointer(ncclWindow_t, size_t offset, int lsaRank, void** address);
extern "C" ncclResult_t ncclGetPeerDevicePointer(ncclWindow_t, size_t offset, int peer, void** address);

#define EXPECT(condition) \
  if (!(condition)) std::printf("line %d: %s; %s\n", __LINE__, #condition, ncclGetLastError(nullptr)), std::exit(1)
#define OK(call) EXPECT((int)(call) == 0)

constexpr int ranks = 3, blocks = 4, threads = 128, rounds = 300, windows = 40;

struct Rank {
  ncclDevComm device;
  ncclWindow_t window;
  int* memory;
  ncclLsaBarrierHandle barrier;
  ncclLLA2AHandle exchange;
  void* peerPointers[ranks];  // as the host has them
  int* checks;                // passed, and failed
};

__global__ void exercise(Rank r) {
  const ncclDevComm& c = r.device;
  const ncclTeam team = ncclTeamLsa(c);
  const int place = blockIdx.x * threads + threadIdx.x, next = (c.rank + 1) % ranks, last = (c.rank + 2) % ranks;
  const auto check = [&](bool right) { atomicAdd(r.checks + !right, 1); };
  check(team.nRanks == ranks && team.rank == c.rank && ncclTeamRail(c).nRanks == 1 && ncclTeamRail(c).rank == 0);
  check(ncclFindWindow(ncclCoopCta(), c, r.memory + 5) == r.window);
  check(ncclGetPeerPointer(r.window, 8, next) == r.peerPointers[next]);

  ncclLsaBarrierSession<ncclCoopCta> builtIn(ncclCoopCta(), c, ncclTeamTagLsa(), blockIdx.x);
  ncclLsaBarrierSession<ncclCoopCta> asked(ncclCoopCta(), c, team, r.barrier, blockIdx.x);
  ncclLLA2ASession<ncclCoopCta> exchange(ncclCoopCta(), c, team, r.exchange, blockIdx.x, ranks * threads);
  for (int round = 0; round < rounds; round++) {
    ((int*)ncclGetLsaPointer(r.window, 0, next))[place] = 1000 * round + c.rank + place;
    builtIn.sync(ncclCoopCta(), cuda::memory_order_acq_rel);
    check(((int*)ncclGetLocalPointer(r.window, 0))[place] == 1000 * round + last + place);
    asked.sync(ncclCoopCta(), cuda::memory_order_acq_rel);

    exchange.bcast(c.rank * threads + threadIdx.x, int4{round, c.rank, place, 7});
    for (int peer = 0; peer < ranks; peer++) {
      const int4 got = exchange.recv<int4>(peer * threads + threadIdx.x);
      check(got.x == round && got.y == peer && got.z == place && got.w == 7);
    }
    exchange.endEpoch(ncclCoopCta());
  }
}

int main() {
  constexpr size_t bytes = 4096 * windows;
  ncclComm_t comms[ranks];
  cudaStream_t streams[ranks];
  char* memory[ranks];
  Rank all[ranks];
  ncclWindow_t registered[ranks][windows];  // more than one chunk of the table that ncclFindWindow searches
  const int devices[ranks] = {};
  cudaFuncAttributes loaded;
  OK(cudaFuncGetAttributes(&loaded, exercise));
  OK(ncclCommInitAll(comms, ranks, devices));

  OK(ncclGroupStart());
  for (int rank = 0; rank < ranks; rank++) {
    Rank& r = all[rank];
    OK(cudaStreamCreateWithFlags(&streams[rank], cudaStreamNonBlocking));
    OK(cudaMallocManaged(&r.checks, 8));
    r.checks[0] = r.checks[1] = 0;
    OK(ncclMemAlloc((void**)&memory[rank], bytes));
    for (int i = 0; i < windows; i++) {
      OK(ncclCommWindowRegister(comms[rank], memory[rank] + 4096 * i, 4096, &registered[rank][i],
                                NCCL_WIN_COLL_SYMMETRIC));
    }
    ncclDevResourceRequirements barriers, exchanges;
    OK(ncclLsaBarrierCreateRequirement(ncclTeamLsa(comms[rank]), blocks, &r.barrier, &barriers));
    OK(ncclLLA2ACreateRequirement(blocks, ncclLLA2ACalcSlots(ranks * threads, sizeof(int4)), &r.exchange, &exchanges));
    ncclDevCommRequirements needs = {};
    needs.lsaBarrierCount = blocks;
    needs.resourceRequirementsList = &barriers;
    barriers.next = &exchanges;
    OK(ncclDevCommCreate(comms[rank], &needs, &r.device));
  }
  OK(ncclGroupEnd());

  for (int rank = 0; rank < ranks; rank++) {
    Rank& r = all[rank];
    r.window = registered[rank][windows - 1];
    r.memory = (int*)(memory[rank] + bytes - 4096);
    for (int peer = 0; peer < ranks; peer++) {
      void* byTeam;
      OK(ncclGetPeerDevicePointer(r.window, 8, peer, &r.peerPointers[peer]));
      OK(ncclGetLsaDevicePointer(r.window, 8, peer, &byTeam));
      EXPECT(byTeam == r.peerPointers[peer]);
    }
  }
  for (int launch = 0; launch < 2; launch++) {
    for (int rank = 0; rank < ranks; rank++) exercise<<<blocks, threads, 0, streams[rank]>>>(all[rank]);
  }
  OK(cudaDeviceSynchronize());

  for (int rank = 0; rank < ranks; rank++) {
    int last;
    OK(cudaMemcpy(&last, all[rank].memory, sizeof last, cudaMemcpyDefault));  // through the window's first address
    EXPECT(last == 1000 * (rounds - 1) + (rank + 2) % ranks);
    EXPECT(all[rank].checks[0] == 2 * blocks * threads * (3 + rounds * (1 + ranks)) && all[rank].checks[1] == 0);
    OK(ncclDevCommDestroy(comms[rank], &all[rank].device));
    for (ncclWindow_t window : registered[rank]) OK(ncclCommWindowDeregister(comms[rank], window));
    OK(ncclCommDestroy(comms[rank]));
    OK(ncclMemFree(memory[rank]));
  }
  std::puts("all checks passed");
}
