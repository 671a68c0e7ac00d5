// The kernels' own source, compiled for the CPU. A block has one thread, and blocks run one after another.
#include "cpu.h"

#define __launch_bounds__(threads)

static void __syncthreads() {}
static bool __syncthreads_or(bool yes) { return yes; }

// These kernels wait only once their call has failed, when they do nothing else. So one that waits is simply run again.
static void relax() { throw kernelWaits; }
static void __trap() { throw kernelTrapped; }

#include "kernels.h"

template <typename Argument>
static int run(void (*kernel)(Argument), unsigned x, unsigned y, const void* bytes, unsigned size) {
  Argument argument;
  if (size != sizeof argument) return -1;
  std::memcpy(&argument, bytes, size);
  gridDim = {x, y}, blockDim = {1, 1};
  try {
    for (blockIdx.y = y; blockIdx.y-- > 0;) {
      for (blockIdx.x = 0; blockIdx.x < x; blockIdx.x++) kernel(argument);
    }
  } catch (Progress progress) {
    return progress;
  }
  return kernelEnded;
}

// Returns a Progress, or -1 if no kernel has that name and takes an argument of that size.
extern "C" int simulate(const char* name, unsigned x, unsigned y, const void* argument, unsigned size) {
#define TRY(kernel) \
  if (std::strcmp(name, #kernel) == 0) return run(kernel, x, y, argument, size)
  TRY(openGate);
  TRY(raiseFlags);
  TRY(guardStream);
  TRY(stampTime);
  TRY(quantizeFloat16);
  TRY(quantizeBFloat16);
  TRY(quantizeFloat32);
  TRY(copyBytes);
  TRY(swapBytes);
  TRY(reduceInt8);
  TRY(reduceInt16);
  TRY(reduceInt32);
  TRY(reduceInt64);
  TRY(reduceFloat8E4M3);
  TRY(reduceFloat8E5M2);
  TRY(reduceFloat16);
  TRY(reduceBFloat16);
  TRY(reduceFloat32);
  TRY(reduceFloat64);
  return -1;
}
