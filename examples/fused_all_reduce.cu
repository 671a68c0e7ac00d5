// The end of a tensor-parallel layer in one kernel: all-reduce, add a bias, and apply ReLU. The ranks are on one host.
//
//   make device-examples && mpirun -n 2 build/bin/fused_all_reduce
#include <algorithm>
#include <vector>

#include "device_common.h"

constexpr int rows = 96, width = 1024, blocks = 8;

// Each row is finished by one block of one rank, which gives it to all.
__global__ void allReduceBiasRelu(gocclDeviceComm comm, gocclDeviceWindow values, const float* bias) {
  __shared__ __align__(16) float row[width];
  if (!goccl::barrier(comm, blockIdx.x)) return;  // Every rank's input is ready.
  for (int r = blockIdx.x * comm.teamSize + comm.teamRank; r < rows; r += gridDim.x * comm.teamSize) {
    goccl::reduce(comm, row, values, r * width, width);
    for (int i = threadIdx.x; i < width; i += blockDim.x) row[i] = fmaxf(row[i] + bias[i], 0);
    goccl::copy(comm, values, row, r * width, width);
  }
  goccl::barrier(comm, blockIdx.x);  // Every rank's rows have arrived.
}

static float input(int rank, int i) { return (i * 7 + rank * 13) % 23 - 11; }

int main() {
  const gocclComm comm = join();
  const gocclDeviceWindow window = newWindow(comm, rows * width);
  gocclDeviceRequirements needs = {GOCCL_DEVICE_LAYOUT};
  needs.barriers = blocks;
  gocclDeviceComm device;
  check(gocclDeviceCommCreate(&device, comm, &needs, {}));
  check(device.teamSize == device.size, "the ranks must be on one host");

  std::vector<float> values(rows * width), bias(width);
  for (int i = 0; i < rows * width; i++) values[i] = input(device.rank, i);
  for (int i = 0; i < width; i++) bias[i] = i % 5 - 2;
  float* biasOnGPU;
  check(cudaMalloc(&biasOnGPU, sizeof(float) * width));
  check(cudaMemcpy(biasOnGPU, bias.data(), sizeof(float) * width, cudaMemcpyDefault));
  check(cudaMemcpy(window.data, values.data(), window.bytes, cudaMemcpyDefault));

  allReduceBiasRelu<<<blocks, 256>>>(device, window, biasOnGPU);
  check(cudaMemcpy(values.data(), window.data, window.bytes, cudaMemcpyDefault));
  check(gocclCommError(comm));

  for (int i = 0; i < rows * width; i++) {
    float want = bias[i % width];
    for (int rank = 0; rank < device.size; rank++) want += input(rank, i);
    check(values[i] == std::max(want, 0.0f), "a value is wrong");
  }
  std::printf("rank %d has all %d values right\n", device.rank, rows * width);
  check(gocclCommDestroy(comm));
  check(gocclMemFree(window.data));
}
