// What CUDA gives a kernel's arithmetic, for the CPU.
#include <atomic>
#include <chrono>
#include <cmath>
#include <cstring>

#define __device__
#define __global__
#define __grid_constant__
#define __forceinline__ inline

static thread_local struct {
  unsigned x, y;
} blockIdx, gridDim, threadIdx, blockDim;

template <typename To, typename From>
static To bitsOf(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

static inline void __threadfence_system() { std::atomic_thread_fence(std::memory_order_seq_cst); }
// As on a GPU, this is not the clock of a trace.
static inline unsigned long long now() { return std::chrono::system_clock::now().time_since_epoch().count(); }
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

// Where a turn leaves a kernel, as in package cudatest.
enum Progress { kernelWaits, kernelEnded, kernelTrapped };
