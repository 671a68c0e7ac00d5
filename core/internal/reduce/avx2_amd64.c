// Kernels for AVX2 with F16C.
#include <immintrin.h>

#define KERNELS goccl_reduce_avx2
#define NAME "avx2"
#define VECTOR_BYTES 32
#define TARGET __attribute__((target("avx2,f16c,prfchw")))
#define CONVERTS_F16 1
#define CONVERTS_F8 1
#define HAS_MASKS 0
#define TESTS_NANS 1
#define NARROW_F16(low, high, rounding) \
  _mm256_set_m128i(_mm256_cvtps_ph((__m256)(high), rounding), _mm256_cvtps_ph((__m256)(low), rounding))
#include "kernels.h"

INLINE wide widen_f16(const void* elements) {
  const __m128i_u* halves = elements;
  return (wide){{(vec)_mm256_cvtph_ps(halves[0]), (vec)_mm256_cvtph_ps(halves[1])}};
}

INLINE vec narrow_f16(vec low, vec high) { return (vec)NARROW_F16(low, high, _MM_FROUND_TO_NEAREST_INT); }

INLINE vu16 min_u16(vu16 a, vu16 b) { return (vu16)_mm256_min_epu16((__m256i)a, (__m256i)b); }

INLINE bool any_nan(vec a, vec b) { return _mm256_movemask_ps(_mm256_cmp_ps((__m256)a, (__m256)b, _CMP_UNORD_Q)); }

INLINE vu16 join_halves(vec low, vec high) { return (vu16)_mm256_blend_epi16((__m256i)low, (__m256i)high, 0xaa); }
