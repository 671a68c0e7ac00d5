// The element types and operators, as every kernel computes them.
#ifndef GOCCL_FORMATS_H_
#define GOCCL_FORMATS_H_

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef long long i64;

enum Op { sum, product, maximum, minimum, average, bitAnd, bitOr, bitXor, preMulSum };
enum Flavor { plain, isSigned, isBool };

#define INLINE static __device__ __forceinline__

#ifdef __CUDACC__
INLINE float halfToFloat(u16 half) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(half));
  return value;
}

INLINE u16 floatToHalf(float value) {
  u16 half;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(value));
  return half;
}

// The GPU's time, in nanoseconds.
INLINE u64 now() {
  u64 time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}
#endif

// The _rn intrinsics are never fused with their neighbours.
INLINE float add(float a, float b) { return __fadd_rn(a, b); }
INLINE double add(double a, double b) { return __dadd_rn(a, b); }
INLINE float multiply(float a, float b) { return __fmul_rn(a, b); }
INLINE double multiply(double a, double b) { return __dmul_rn(a, b); }
INLINE float divide(float a, u32 n) { return __fdiv_rn(a, (float)n); }
INLINE double divide(double a, u32 n) { return __ddiv_rn(a, (double)n); }
INLINE bool negative(float a) { return (int)__float_as_uint(a) < 0; }
INLINE bool negative(double a) { return __double_as_longlong(a) < 0; }

// A format says how an element's bits become an accumulator, how two of those combine, and how one is rounded.
template <typename Bits, typename Real>
struct Floating {
  typedef Bits Element;
  typedef Real Accumulator;
  enum { bitwise = false };
  INLINE Real plus(Real a, Real b) { return add(a, b); }
  INLINE Real times(Real a, Real b) { return multiply(a, b); }
  INLINE Real mean(Real a, u32 n, u32) { return divide(a, n); }
  INLINE Real extreme(Real a, Real b, bool wantLess, u32) {
    bool less = a < b || (a == b && negative(a));
    return a != a || (b == b && less == wantLess) ? a : b;
  }
  INLINE Real logic(Real a, Real, u32) { return a; }
};

template <typename Bits>
struct Single : Floating<Bits, float> {
  INLINE float factor(u64 bits) { return __uint_as_float((u32)bits); }
};

struct Float64 : Floating<u64, double> {
  INLINE double factor(u64 bits) { return __longlong_as_double((i64)bits); }
  INLINE double widen(u64 bits, u32) { return factor(bits); }
  INLINE u64 round(double a) { return a != a ? 0x7ff8000000000000 : (u64)__double_as_longlong(a); }
};

struct Float32 : Single<u32> {
  INLINE float widen(u32 bits, u32) { return __uint_as_float(bits); }
  INLINE u32 round(float a) { return a != a ? 0x7fc00000 : __float_as_uint(a); }
};

struct Float16 : Single<u16> {
  INLINE float widen(u16 bits, u32) { return halfToFloat(bits); }
  INLINE u16 round(float a) { return a != a ? 0x7e00 : floatToHalf(a); }
};

// Drops the low bits, rounding to nearest even.
INLINE u32 shorten(u32 bits, int drop) { return (bits + (1u << (drop - 1)) - 1 + (bits >> drop & 1)) >> drop; }

struct BFloat16 : Single<u16> {
  INLINE float widen(u16 bits, u32) { return __uint_as_float((u32)bits << 16); }
  INLINE u16 round(float a) { return a != a ? 0x7fc0 : shorten(__float_as_uint(a), 16); }
};

template <int Mantissa, int Bias, u32 Largest, u32 NaN>
struct Float8 : Single<u8> {
  INLINE u8 round(float a) {
    u32 bits = __float_as_uint(a), magnitude = bits & 0x7fffffff, code;
    if (magnitude < (128 - Bias) << 23) {
      // Adding a number whose last place is the smallest subnormal does the rounding.
      const u32 anchor = (128 - Bias - Mantissa + 23) << 23;
      code = __float_as_uint(add(__uint_as_float(magnitude), __uint_as_float(anchor))) - anchor;
    } else {
      code = shorten(magnitude - ((127 - Bias) << 23), 23 - Mantissa);
    }
    return a != a ? NaN : (bits >> 24 & 0x80) | (code < Largest ? code : Largest);
  }
};

struct Float8E4M3 : Float8<3, 7, 0x7e, 0x7f> {
  INLINE float widen(u8 bits, u32) {
    u32 magnitude = bits & 0x7f;
    return multiply(halfToFloat(magnitude == 0x7f ? 0x7e00 : (bits & 0x80) << 8 | magnitude << 7), 256.0f);
  }
};

struct Float8E5M2 : Float8<2, 15, 0x7b, 0x7e> {
  INLINE float widen(u8 bits, u32) { return halfToFloat(bits << 8); }
};

// Bits above the element's are zero after widen, and do not matter after arithmetic.
template <typename Bits, typename Word>
struct Integer {
  typedef Bits Element;
  typedef Word Accumulator;
  enum { bitwise = true };
  static constexpr Word sign = (Word)1 << (8 * sizeof(Bits) - 1);
  INLINE Word factor(u64 bits) { return (Word)bits; }
  INLINE Word widen(Bits bits, u32 flavor) { return sizeof(Bits) == 1 && flavor == isBool ? bits != 0 : bits; }
  INLINE Bits round(Word a) { return (Bits)a; }
  INLINE Word plus(Word a, Word b) { return a + b; }
  INLINE Word times(Word a, Word b) { return a * b; }
  INLINE Word mean(Word a, u32 n, u32 flavor) {
    bool below = flavor == isSigned && (a & sign);
    Word quotient = (Word)(Bits)(below ? 0 - a : a) / n;
    return below ? 0 - quotient : quotient;
  }
  INLINE Word extreme(Word a, Word b, bool wantLess, u32 flavor) {
    Word flip = flavor == isSigned ? sign : 0;
    return ((a ^ flip) < (b ^ flip)) == wantLess ? a : b;
  }
  INLINE Word logic(Word a, Word b, u32 op) { return op == bitAnd ? a & b : op == bitOr ? a | b : a ^ b; }
};

#define EACH_LANE _Pragma("unroll") for (int i = 0; i < lanes; i++)

template <typename F, int lanes, typename Job, typename Vector>
INLINE Vector combineLanes(const Job& w, Vector a, Vector b) {
  if (w.op == sum || w.op == average || w.op == preMulSum) {
    EACH_LANE a.lane[i] = F::plus(a.lane[i], b.lane[i]);
  } else if (w.op == product) {
    EACH_LANE a.lane[i] = F::times(a.lane[i], b.lane[i]);
  } else if (!F::bitwise || w.op <= minimum) {
    EACH_LANE a.lane[i] = F::extreme(a.lane[i], b.lane[i], w.op == minimum, w.flavor);
  } else {
    EACH_LANE a.lane[i] = F::logic(a.lane[i], b.lane[i], w.op);
  }
  return a;
}

#endif
