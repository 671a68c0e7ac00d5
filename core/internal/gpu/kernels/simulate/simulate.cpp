// The kernels' own source, compiled for the CPU. A block has one thread, and blocks run one after another.
#include <atomic>
#include <cmath>
#include <cstring>

#define __device__
#define __global__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(threads)

static thread_local struct {
  unsigned x, y;
} blockIdx, gridDim, threadIdx, blockDim;

template <typename To, typename From>
static To bitsOf(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

static void __threadfence_system() { std::atomic_thread_fence(std::memory_order_seq_cst); }
static float __fadd_rn(float a, float b) { return a + b; }
__attribute__((noinline)) static float __fmul_rn(float a, float b) { return a * b; }  // so never fused
static float __fdiv_rn(float a, float b) { return a / b; }
static double __dadd_rn(double a, double b) { return a + b; }
__attribute__((noinline)) static double __dmul_rn(double a, double b) { return a * b; }
static double __ddiv_rn(double a, double b) { return a / b; }
static unsigned __float_as_uint(float a) { return bitsOf<unsigned>(a); }
static float __uint_as_float(unsigned a) { return bitsOf<float>(a); }
static long long __double_as_longlong(double a) { return bitsOf<long long>(a); }
static double __longlong_as_double(long long a) { return bitsOf<double>(a); }

static float halfToFloat(unsigned short half) {
  int exponent = half >> 10 & 31, fraction = half & 1023;
  float magnitude = std::ldexp(exponent ? 1024.0f + fraction : 2.0f * fraction, exponent - 25);
  if (exponent == 31) magnitude = fraction ? NAN : INFINITY;
  return half >> 15 ? -magnitude : magnitude;
}

static unsigned short floatToHalf(float value) {
  int sign = std::signbit(value) << 15;
  float magnitude = std::fabs(value);
  if (magnitude >= 65520) return sign | 0x7c00;
  int exponent = magnitude < 0x1p-14f ? -14 : std::ilogb(magnitude);
  return sign | (((exponent + 14) << 10) + (int)std::nearbyint(std::ldexp(magnitude, 10 - exponent)));
}

#include "kernels.h"

template <typename Argument>
static int run(void (*kernel)(Argument), unsigned x, unsigned y, const void* bytes, unsigned size) {
  Argument argument;
  if (size != sizeof argument) return 0;
  std::memcpy(&argument, bytes, size);
  gridDim = {x, y}, blockDim = {1, 1};
  for (blockIdx.y = y; blockIdx.y-- > 0;) {
    for (blockIdx.x = 0; blockIdx.x < x; blockIdx.x++) kernel(argument);
  }
  return 1;
}

// Returns 0 if no kernel has that name and takes an argument of that size.
extern "C" int simulate(const char* name, unsigned x, unsigned y, const void* argument, unsigned size) {
#define TRY(kernel) \
  if (std::strcmp(name, #kernel) == 0) return run(kernel, x, y, argument, size)
  TRY(openGate);
  TRY(raiseFlags);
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
  return 0;
}
