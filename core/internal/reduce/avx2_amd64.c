// Kernels for AVX2 with F16C.
#include <immintrin.h>

#define KERNELS goccl_reduce_avx2
#define NAME "avx2"
#define VECTOR_BYTES 32
#define TARGET __attribute__((target("avx2,f16c")))
#define CONVERTS_F16 1
#include "kernels.h"

INLINE wide widen_f16(vec elements) {
  const __m128i low = _mm256_castsi256_si128((__m256i)elements), high = _mm256_extracti128_si256((__m256i)elements, 1);
  return (wide){{(vec)_mm256_cvtph_ps(low), (vec)_mm256_cvtph_ps(high)}};
}

INLINE vec narrow_f16(vec low, vec high) {
  return (vec)_mm256_set_m128i(_mm256_cvtps_ph((__m256)high, _MM_FROUND_TO_NEAREST_INT),
                               _mm256_cvtps_ph((__m256)low, _MM_FROUND_TO_NEAREST_INT));
}
