// Kernels for NEON, which every arm64 CPU has.
#include <arm_neon.h>

#define KERNELS goccl_reduce_baseline
#define NAME "neon"
#define VECTOR_BYTES 16
#define TARGET
#define CONVERTS_F16 1
#define CONVERTS_F8 0
#define HAS_MASKS 0
#define TESTS_NANS 0
#include "kernels.h"

INLINE wide widen_f16(const void* elements) {
  float16x8_t x;
  memcpy(&x, elements, sizeof x);
  return (wide){{(vec)vcvt_f32_f16(vget_low_f16(x)), (vec)vcvt_high_f32_f16(x)}};
}

INLINE vec narrow_f16(vec low, vec high) {
  return (vec)vcvt_high_f16_f32(vcvt_f16_f32((float32x4_t)low), (float32x4_t)high);
}
