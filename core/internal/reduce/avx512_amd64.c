// Kernels for AVX-512 as Skylake has it.
#include <immintrin.h>

#define KERNELS goccl_reduce_avx512
#define NAME "avx512"
#define VECTOR_BYTES 64
#define TARGET __attribute__((target("avx512bw,avx512dq,prfchw")))
#define CONVERTS_F16 1
#define CONVERTS_F8 1
#define HAS_MASKS 1
#define TESTS_NANS 0
#define NARROW_F16(low, high, rounding)                                                \
  _mm512_inserti64x4(_mm512_castsi256_si512(_mm512_cvtps_ph((__m512)(low), rounding)), \
                     _mm512_cvtps_ph((__m512)(high), rounding), 1)
#include "kernels.h"

INLINE wide widen_f16(const void* elements) {
  const __m256i_u* halves = elements;
  return (wide){{(vec)_mm512_cvtph_ps(halves[0]), (vec)_mm512_cvtph_ps(halves[1])}};
}

INLINE vec narrow_f16(vec low, vec high) { return (vec)NARROW_F16(low, high, _MM_FROUND_TO_NEAREST_INT); }

INLINE vu16 min_u16(vu16 a, vu16 b) { return (vu16)_mm512_min_epu16((__m512i)a, (__m512i)b); }

INLINE vec fix_nans_f32(vec x) {
  // One digit for each class of value. The two classes of NaN take the first operand, and the others the second.
  const __m512i choices = _mm512_set1_epi32(0x11111100);
  return (vec)_mm512_fixupimm_ps((__m512)SPLAT(vu32, F32_NAN), (__m512)x, choices, 0);
}

// The method of convert.h, in five instructions.
INLINE vec narrow_bf16(vec even, vec odd) {
  const __m512i swap_halves = _mm512_set4_epi32(0x0d0c0f0e, 0x09080b0a, 0x05040706, 0x01000302);
  const __m512i kept = _mm512_mask_shuffle_epi8((__m512i)odd, 0x3333333333333333, (__m512i)even, swap_halves);
  const __m512i lost = _mm512_mask_shuffle_epi8((__m512i)even, 0xcccccccccccccccc, (__m512i)odd, swap_halves);
  const __m512i one = _mm512_set1_epi16(1);
  const __mmask32 up = _mm512_cmpgt_epu16_mask(lost | (kept & one), _mm512_set1_epi16(INT16_MIN));
  return (vec)_mm512_mask_add_epi16(kept, up, kept, one);
}
