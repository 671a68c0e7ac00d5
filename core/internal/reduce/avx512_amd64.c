// Kernels for AVX-512 as Skylake has it.
#include <immintrin.h>

#define KERNELS goccl_reduce_avx512
#define NAME "avx512"
#define VECTOR_BYTES 64
#define TARGET __attribute__((target("avx512bw,avx512dq")))
#define CONVERTS_F16 1
#include "kernels.h"

INLINE wide widen_f16(vec elements) {
  const __m256i low = _mm512_castsi512_si256((__m512i)elements), high = _mm512_extracti64x4_epi64((__m512i)elements, 1);
  return (wide){{(vec)_mm512_cvtph_ps(low), (vec)_mm512_cvtph_ps(high)}};
}

INLINE vec narrow_f16(vec low, vec high) {
  return (vec)_mm512_inserti64x4(_mm512_castsi256_si512(_mm512_cvtps_ph((__m512)low, _MM_FROUND_TO_NEAREST_INT)),
                                 _mm512_cvtps_ph((__m512)high, _MM_FROUND_TO_NEAREST_INT), 1);
}
