// The arithmetic of the quantized format, for CPUs and GPUs alike. Every operation is a rounded float32 operation of
// IEEE 754, and none is fused.
#ifndef GOCCL_QUANTIZE_BLOCK_H
#define GOCCL_QUANTIZE_BLOCK_H

#ifdef __CUDACC__
#define INFINITY __uint_as_float(0x7f800000)
#define NAN __uint_as_float(0x7fc00000)
#else
#include <math.h>
#include <stdbool.h>
#endif

enum { BLOCK_LEN = 64 };

// A block is its scale, as a float32, and then a code for each value.
static inline int block_bytes(int bits) { return 4 + BLOCK_LEN * bits / 8; }

static inline int top_code(int bits) { return (1 << (bits - 1)) - 1; }

static inline bool is_finite(float x) { return fabsf(x) < INFINITY; }

// With 4 bits, the levels are spaced as the squares are. Optimizers such as Adam scale each value by its own size, so
// even spacing, which rounds most small values to zero, costs them more.
enum { MOST_SQUARED_LEVELS = 7 };

// Counts the midpoints between levels that lie below x.
static inline int squared_code_of(float x, float largest, int levels) {
  const float scaled = fabsf(x) / largest * (float)(levels * levels);
  int code = 0;
  for (int below = 0; below < MOST_SQUARED_LEVELS; below++) code += scaled > (float)(below * below + below) + 0.5f;
  return x < 0 ? -code : code;
}

// Adding and taking away 1.5 * 2^23 rounds to a whole number, with ties to even.
static inline int even_code_of(float x, float largest, int levels) {
  const float scaled = x / largest * (float)levels;
  const float shifted = scaled + 12582912.0f;
  return (int)(shifted - 12582912.0f);
}

static inline int code_of(float x, float largest, int levels) {
  return levels <= MOST_SQUARED_LEVELS ? squared_code_of(x, largest, levels) : even_code_of(x, largest, levels);
}

static inline float value_of(int code, float largest, int levels) {
  if (levels <= MOST_SQUARED_LEVELS) code *= code < 0 ? -code : code, levels *= levels;
  return (float)code / (float)levels * largest;
}

// A block with a value that is not finite has a scale whose sign is set. Its outermost codes then stand for such
// values.
static inline int special_code_of(float x, float largest, int top) {
  if (is_finite(x)) return largest == 0 ? 0 : code_of(x, largest, top - 1);
  return x > 0 ? top : x < 0 ? -top : -top - 1;
}

static inline float special_value_of(int code, float largest, int top) {
  return code == top ? INFINITY : code == -top ? -INFINITY : code < -top ? NAN : value_of(code, largest, top - 1);
}

#endif
