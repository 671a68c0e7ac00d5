// What the examples of the device API share.
#ifndef EXAMPLES_DEVICE_COMMON_H_
#define EXAMPLES_DEVICE_COMMON_H_

#include <goccl.h>
#include <goccl_device.h>

#include <cstdio>
#include <cstdlib>

inline void check(bool ok, const char* problem) {
  if (ok) return;
  std::fprintf(stderr, "%s\n", problem);
  std::exit(1);
}
inline void check(gocclResult result) { check(result == gocclSuccess, gocclLastError()); }
inline void check(cudaError_t result) { check(result == cudaSuccess, cudaGetErrorString(result)); }

// Joins the processes that mpirun, srun or torchrun started, and takes a GPU.
inline gocclComm join() {
  gocclComm comm;
  int gpus, teamRank;
  check(gocclCommInitFromEnv(&comm, nullptr));
  check(gocclCommTeam(comm, &teamRank, nullptr));
  check(cudaGetDeviceCount(&gpus));
  check(cudaSetDevice(teamRank % gpus));
  return comm;
}

// Every rank calls it.
inline gocclDeviceWindow newWindow(gocclComm comm, size_t floats) {
  gocclBuffer buffer = {nullptr, (int64_t)floats, nullptr, gocclFloat32, gocclCudaMemory};
  gocclWindow window;
  gocclDeviceWindow onDevice;
  check(gocclMemAlloc(&buffer.data, floats * sizeof(float)));
  check(gocclWindowRegister(&window, comm, &buffer, {}));
  check(gocclWindowOnDevice(window, &onDevice));
  return onDevice;
}

#endif
