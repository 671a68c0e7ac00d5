// A kernel computes values and puts them to the next rank, on any host, without ending.
//
//   make device-examples && mpirun -n 2 build/bin/network_put
#include <vector>

#include "device_common.h"

constexpr int count = 100000, blocks = 4;

// Each block has a context, a signal and a part of the data.
__global__ void putToNext(gocclDeviceComm comm, gocclDeviceWindow inbox, float* values) {
  goccl::Network network(comm, blockIdx.x);
  const int first = blockIdx.x * count;
  for (int i = first + threadIdx.x; i < first + count; i += blockDim.x) values[i] = comm.rank + i;
  network.put((comm.rank + 1) % comm.size, inbox, first * sizeof(float), values + first, count * sizeof(float),
              blockIdx.x);
  if (!network.waitSignal(blockIdx.x, 1)) return;
  for (int i = first + threadIdx.x; i < first + count; i += blockDim.x) values[i] = 2 * ((float*)inbox.data)[i];
}

int main() {
  const gocclComm comm = join();
  const gocclDeviceWindow inbox = newWindow(comm, blocks * count);
  gocclDeviceRequirements needs = {GOCCL_DEVICE_LAYOUT};
  needs.contexts = needs.signals = blocks;
  gocclDeviceComm device;
  check(gocclDeviceCommCreate(&device, comm, &needs, {}));

  float* onGPU;
  std::vector<float> values(blocks * count);
  check(cudaMalloc(&onGPU, inbox.bytes));
  putToNext<<<blocks, 256>>>(device, inbox, onGPU);
  check(cudaMemcpy(values.data(), onGPU, inbox.bytes, cudaMemcpyDefault));
  check(gocclCommError(comm));

  const int previous = (device.rank + device.size - 1) % device.size;
  for (int i = 0; i < blocks * count; i++) check(values[i] == 2 * (previous + i), "a value is wrong");
  std::printf("rank %d, in a team of %d, has all %d values right\n", device.rank, device.teamSize, blocks * count);
  check(gocclCommDestroy(comm));  // It sends what is still queued.
  check(gocclMemFree(inbox.data));
}
