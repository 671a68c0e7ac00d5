// Encodes and decodes runs of float32. The loops are written so that the compiler can use vectors.
#include "quantize.h"

#include <string.h>

#include "block.h"
#include "mode.h"

enum { HALF = BLOCK_LEN / 2 };

// Magnitudes compare as their bits do, and a NaN's are above infinity's.
static float largest_magnitude(const float* x) {
  int32_t most = 0, bits;
  for (int i = 0; i < BLOCK_LEN; i++) {
    memcpy(&bits, &x[i], 4);
    bits &= INT32_MAX;
    most = bits > most ? bits : most;
  }
  float largest;
  memcpy(&largest, &most, 4);
  return largest;
}

// Returns the block's scale.
static float encode_special(const float* x, int8_t* codes, int top) {
  float largest = 0;
  for (int i = 0; i < BLOCK_LEN; i++) {
    if (is_finite(x[i]) && fabsf(x[i]) > largest) largest = fabsf(x[i]);
  }
  for (int i = 0; i < BLOCK_LEN; i++) codes[i] = (int8_t)special_code_of(x[i], largest, top);
  return -largest;
}

// Replaces x with what the encoding leaves out. It returns false, and leaves zeros, if some value is not finite.
static bool encode_block(float* restrict x, uint8_t* restrict block, int bits) {
  const int top = top_code(bits);
  int8_t codes[BLOCK_LEN] = {0};
  float scale = largest_magnitude(x);
  const bool finite = is_finite(scale);
  if (!finite) {
    scale = encode_special(x, codes, top);
    memset(x, 0, BLOCK_LEN * sizeof *x);
  } else if (scale > 0) {
    for (int i = 0; i < BLOCK_LEN; i++) {
      const int code = code_of(x[i], scale, top);
      codes[i] = (int8_t)code;
      x[i] -= value_of(code, scale, top);
    }
  }
  memcpy(block, &scale, 4);
  if (bits == 8) {
    memcpy(block + 4, codes, BLOCK_LEN);
  } else {
    for (int i = 0; i < HALF; i++) block[4 + i] = (uint8_t)((codes[i] & 15) | (uint8_t)codes[HALF + i] << 4);
  }
  return finite;
}

static void decode_block(const uint8_t* restrict block, float* restrict x, int bits) {
  const int top = top_code(bits);
  int8_t codes[BLOCK_LEN];
  float scale;
  memcpy(&scale, block, 4);
  if (bits == 8) {
    memcpy(codes, block + 4, BLOCK_LEN);
  } else {
    for (int i = 0; i < HALF; i++) {
      codes[i] = (int8_t)(((block[4 + i] & 15) ^ 8) - 8);
      codes[HALF + i] = (int8_t)(((block[4 + i] >> 4) ^ 8) - 8);
    }
  }
  if (signbit(scale)) {
    for (int i = 0; i < BLOCK_LEN; i++) x[i] = special_value_of(codes[i], -scale, top);
  } else {
    for (int i = 0; i < BLOCK_LEN; i++) x[i] = value_of(codes[i], scale, top);
  }
}

// These two are not inlined, so that no arithmetic moves across a change of the mode.
__attribute__((noinline)) static void encode(float* values, size_t count, float* feedback, bool is_sum, uint8_t* blocks,
                                             int bits) {
  for (size_t at = 0; at < count; at += BLOCK_LEN, blocks += block_bytes(bits)) {
    const size_t n = count - at < BLOCK_LEN ? count - at : BLOCK_LEN;
    float* x = values + at;
    memset(x + n, 0, (BLOCK_LEN - n) * sizeof *x);
    if (feedback && !is_sum) {
      for (size_t i = 0; i < n; i++) x[i] += feedback[at + i];
    }
    const bool finite = encode_block(x, blocks, bits);
    if (feedback && is_sum && finite) {
      for (size_t i = 0; i < n; i++) feedback[at + i] += x[i];
    } else if (feedback) {
      memcpy(feedback + at, x, n * sizeof *x);
    }
  }
}

__attribute__((noinline)) static void decode(const uint8_t* blocks, float* values, size_t count, int bits) {
  for (size_t at = 0; at < count; at += BLOCK_LEN, blocks += block_bytes(bits)) decode_block(blocks, values + at, bits);
}

void goccl_quantize(uintptr_t values, size_t count, uintptr_t feedback, bool is_sum, uintptr_t blocks, int bits) {
  const fp_mode mode = get_mode();
  set_mode(default_mode(mode));
  encode((float*)values, count, (float*)feedback, is_sum, (uint8_t*)blocks, bits);
  set_mode(mode);
}

void goccl_dequantize(uintptr_t blocks, uintptr_t values, size_t count, int bits) {
  const fp_mode mode = get_mode();
  set_mode(default_mode(mode));
  decode((const uint8_t*)blocks, (float*)values, count, bits);
  set_mode(mode);
}
