// Conversions between elements and accumulators. Part of the template in kernels.h.
#include "vector.h"

// The accumulators of one vector of elements: as many vectors as the type's growth.
//
// Narrow floats are widened in place, with shifts and masks, as shuffles are scarce: v[k] holds the k-th element of
// every 32-bit lane. Only partial results, which are stored in element order, pay for sorting them.
typedef struct {
  vec v[4];
} wide;

// growth is the size of an accumulator, in elements.
INLINE int growth(enum type type) { return type == E4M3 || type == E5M2 ? 4 : type == F16 || type == BF16 ? 2 : 1; }
INLINE bool accumulates_f32(enum type type) { return type == F32 || growth(type) > 1; }

#if CONVERTS_F16
INLINE wide widen_f16(const void* elements);  // these two keep element order
INLINE vec narrow_f16(vec low, vec high);
#endif

// An 8-bit float is the top half of a float16, or nearly, so it can go through the instructions for those. Its
// accumulators are then the even elements in v[0] and v[1], and the odd ones in v[2] and v[3].
#if CONVERTS_F8
INLINE vu16 min_u16(vu16 a, vu16 b);

// An inexact result is odd, so that rounding it again is right. Rounding down and up gives its two neighbours.
INLINE vu16 narrow_f16_to_odd(vec low, vec high) {
  const vu16 down = (vu16)NARROW_F16(low, high, _MM_FROUND_TO_NEG_INF);
  const vu16 up = (vu16)NARROW_F16(low, high, _MM_FROUND_TO_POS_INF);
  return min_u16(down, up) | ((down ^ up) & 1);
}
#endif

INLINE bool in_element_order(enum type type) { return growth(type) == 1 || (type == F16 && CONVERTS_F16); }

INLINE wide from_element_order(enum type type, wide x) {
  if (in_element_order(type)) return x;
  if (growth(type) == 4 && CONVERTS_F8) {
    unzip(&x.v[0], &x.v[1]), unzip(&x.v[2], &x.v[3]);
    return (wide){{x.v[0], x.v[2], x.v[1], x.v[3]}};
  }
  unzip(&x.v[0], &x.v[1]);
  if (growth(type) == 4) unzip(&x.v[2], &x.v[3]), unzip(&x.v[0], &x.v[2]), unzip(&x.v[1], &x.v[3]);
  return x;
}

INLINE wide to_element_order(enum type type, wide x) {
  if (in_element_order(type)) return x;
  if (growth(type) == 4 && CONVERTS_F8) {
    zip(&x.v[0], &x.v[2]), zip(&x.v[1], &x.v[3]);
    return (wide){{x.v[0], x.v[2], x.v[1], x.v[3]}};
  }
  if (growth(type) == 4) zip(&x.v[1], &x.v[3]), zip(&x.v[0], &x.v[2]), zip(&x.v[2], &x.v[3]);
  zip(&x.v[0], &x.v[1]);
  return x;
}

#define F32_SIGN 0x80000000u
#define F32_INFINITY 0x7f800000
#define F32_NAN 0x7fc00000u
#define F64_NAN 0x7ff8000000000000u

#if TESTS_NANS
INLINE bool any_nan(vec a, vec b);
INLINE vu16 join_halves(vec low, vec high);
#else
// It may say yes to be safe.
INLINE bool any_nan(vec a, vec b) { return (void)a, (void)b, true; }

// The low half of each lane of low, and the high half of each of high.
INLINE vu16 join_halves(vec low, vec high) { return (vu16)((low & 0xffff) | (high & 0xffff0000)); }
#endif

#if HAS_MASKS
INLINE vec fix_nans_f32(vec x);
INLINE vec narrow_bf16(vec even, vec odd);
#else
INLINE vec fix_nans_f32(vec x) { return SELECT(vu32, (vf32)x != (vf32)x, SPLAT(vu32, F32_NAN), x); }

// narrow_bf16 gathers the halves that stay and the halves that go, then rounds both vectors at once. With the last kept
// bit folded in, ties to even means: up if more than half goes. Instructions for bfloat16 would flush subnormals.
INLINE vec narrow_bf16(vec even, vec odd) {
  const vu16 kept = join_halves(even >> 16, odd), lost = join_halves(even, odd << 16);
  return (vec)(kept - (vu16)((vi16)((lost | (kept & 1)) ^ 0x8000) > 0));
}
#endif

INLINE vec fix_nans_f64(vec x) { return (vec)SELECT(vu64, (vf64)x != (vf64)x, SPLAT(vu64, F64_NAN), x); }

// A float with a shorter exponent than float32's, converted in software.
struct minifloat {
  int bits, fraction, bias;
  int largest;  // finite magnitude
  int ceiling;  // the magnitude that an overflow gives
  int nan;
};

INLINE struct minifloat minifloat_of(enum type type) {
  if (type == E4M3) return (struct minifloat){8, 3, 7, 0x7e, 0x7e, 0x7f};
  if (type == E5M2) return (struct minifloat){8, 2, 15, 0x7b, 0x7b, 0x7e};
  return (struct minifloat){16, 10, 15, 0x7bff, 0x7c00, 0x7e00};
}

// Adding this float32 to a value in f's subnormal range rounds it to f, and leaves f's bits at the bottom of the sum.
INLINE vec subnormal_anchor(struct minifloat f) { return SPLAT(vu32, (151u - f.bias - f.fraction) << 23); }

// widen_minifloat converts the top bits of each lane.
INLINE vec widen_minifloat(struct minifloat f, vec x) {
  const vec magnitude = x << 1 >> (33 - f.bits), anchor = subnormal_anchor(f);
  const vec subnormal = (vec)((vf32)(magnitude | anchor) - (vf32)anchor);
  vec y = (magnitude << (23 - f.fraction)) + ((127u - f.bias) << 23);
  y = SELECT(vu32, (vi32)magnitude < 1 << f.fraction, subnormal, y);
  y |= (vec)((vi32)magnitude > f.largest) & F32_INFINITY;  // the fraction tells NaN from infinity
  return y | (x & F32_SIGN);
}

// narrow_minifloat leaves its result in the bottom bits of each lane.
INLINE vec narrow_minifloat(struct minifloat f, vec x) {
  const int dropped = 23 - f.fraction;
  const vec magnitude = x & ~F32_SIGN, anchor = subnormal_anchor(f);
  const vec subnormal = (vec)((vf32)magnitude + (vf32)anchor) - anchor;
  vec y = (magnitude - ((127u - f.bias) << 23) + ((1u << (dropped - 1)) - 1) + (magnitude >> dropped & 1)) >> dropped;
  y = SELECT(vu32, (vi32)magnitude < (128 - f.bias) << 23, subnormal, y);
  y = SELECT(vu32, (vi32)y > f.ceiling, SPLAT(vi32, f.ceiling), y);
  return SELECT(vu32, (vi32)magnitude > F32_INFINITY, SPLAT(vi32, f.nan), y | (x & F32_SIGN) >> (32 - f.bits));
}

#if CONVERTS_F8
// E4M3 has one bit of exponent less than float16. Moved down by that bit, it is a float16 that is this much too small.
#define E4M3_SCALE 256.0f

// f8_to_f16 converts the top byte of each 16-bit lane. The other byte must be zero. E4M3 comes out too small, by its
// scale.
INLINE vu16 f8_to_f16(enum type type, vu16 x) {
  if (type == E5M2) return x;
  x = (vu16)((vi16)x >> 1) & 0xbfff;
  return x | ((x + 0x80) & 0x4000);  // only the NaN carries
}

// f16_to_f8 undoes f8_to_f16, and rounds. It leaves garbage in the bottom byte of each lane.
INLINE vu16 f16_to_f8(enum type type, vu16 half) {
  const struct minifloat f = minifloat_of(type);
  const int shift = type == E4M3;
  const vu16 magnitude = half & 0x7fff;
  vu16 y = min_u16(magnitude, SPLAT(vu16, (uint16_t)(f.ceiling << (8 - shift)))) << shift;
  y += 0x7f + (y >> 8 & 1);
  return SELECT(vu16, (vi16)magnitude > 0x7c00, SPLAT(vu16, (uint16_t)(f.nan << 8)), y | (half ^ magnitude));
}

INLINE wide widen_f8(enum type type, vu16 x) {
  x = f8_to_f16(type, x);
  const wide y = widen_f16(&x);
  if (type == E5M2) return y;
  return (wide){{(vec)((vf32)y.v[0] * E4M3_SCALE), (vec)((vf32)y.v[1] * E4M3_SCALE)}};
}

INLINE vu16 narrow_f8(enum type type, vec low, vec high) {
  if (type == E4M3) low = (vec)((vf32)low * (1 / E4M3_SCALE)), high = (vec)((vf32)high * (1 / E4M3_SCALE));
  return f16_to_f8(type, narrow_f16_to_odd(low, high));
}

// A sum of just two needs no scaling and no rounding to odd. Rounding it twice is harmless, because float16 has more
// than twice the precision.
INLINE vu16 add_top_f8(enum type type, vu16 a, vu16 b) {
  a = f8_to_f16(type, a), b = f8_to_f16(type, b);
  const wide x = widen_f16(&a), y = widen_f16(&b);
  return f16_to_f8(type, (vu16)narrow_f16((vec)((vf32)x.v[0] + (vf32)y.v[0]), (vec)((vf32)x.v[1] + (vf32)y.v[1])));
}

INLINE vec add_f8(enum type type, vu16 a, vu16 b) {
  return (vec)(add_top_f8(type, a << 8, b << 8) >> 8 | (add_top_f8(type, a & 0xff00, b & 0xff00) & 0xff00));
}
#endif

// widen reads one vector of elements, or as much of one as `bytes` allows.
INLINE wide widen(enum type type, uintptr_t address, ptrdiff_t bytes) {
  const vec x = load(address, bytes);
  if (type == BOOL) return (wide){{(vec)((vu8)x != 0) & 0x01010101}};
  if (growth(type) == 1) return (wide){{x}};
  if (type == BF16) return (wide){{x << 16, x & 0xffff0000}};
#if CONVERTS_F16
  if (type == F16) return widen_f16(TAKES_TAILS ? &x : (const void*)address);  // x86 converts faster from memory
#endif
#if CONVERTS_F8
  if (growth(type) == 4) {
    const wide even = widen_f8(type, (vu16)x << 8), odd = widen_f8(type, (vu16)x & 0xff00);
    return (wide){{even.v[0], even.v[1], odd.v[0], odd.v[1]}};
  }
#endif
  const struct minifloat f = minifloat_of(type);
  wide y = {0};
  UNROLLED for (int k = 0; k < growth(type); k++) y.v[k] = widen_minifloat(f, x << (32 - (k + 1) * f.bits));
  return y;
}

// narrow rounds accumulators to elements, and gives every NaN the same bits.
INLINE vec narrow(enum type type, wide x) {
  if (type == F32) return fix_nans_f32(x.v[0]);
  if (type == F64) return fix_nans_f64(x.v[0]);
  if (growth(type) == 1) return x.v[0];
  if ((type == BF16 || (type == F16 && CONVERTS_F16)) && __builtin_expect(any_nan(x.v[0], x.v[1]), !TESTS_NANS)) {
    x.v[0] = fix_nans_f32(x.v[0]), x.v[1] = fix_nans_f32(x.v[1]);
  }
  if (type == BF16) return narrow_bf16(x.v[0], x.v[1]);
#if CONVERTS_F16
  if (type == F16) return narrow_f16(x.v[0], x.v[1]);
#endif
#if CONVERTS_F8
  if (growth(type) == 4) {
    return (vec)(narrow_f8(type, x.v[0], x.v[1]) >> 8 | (narrow_f8(type, x.v[2], x.v[3]) & 0xff00));
  }
#endif
  const struct minifloat f = minifloat_of(type);
  vec y = {0};
  UNROLLED for (int k = 0; k < growth(type); k++) y |= narrow_minifloat(f, x.v[k]) << k * f.bits;
  return y;
}
