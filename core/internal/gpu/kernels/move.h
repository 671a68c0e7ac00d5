// Copies and reduces plain memory, for peer.cu. Every protocol comes here for its arithmetic.
#ifndef GOCCL_MOVE_H_
#define GOCCL_MOVE_H_

#include "formats.h"

enum Format { int8, int16, int32, int64, float8E4M3, float8E5M2, float16, bfloat16, float32, float64 };

// Move gives each destination the one source, or the reduction of all of them. A thread reads an element of every
// source before it writes that of any destination, so the two may be the same memory.
struct Move {
  const u64 *from, *to;
  u32 sources, destinations;
  u64 bytes;
  u32 threads;  // the first so many of the block
  u32 op, flavor;
  u32 divisor;  // of an average, or zero
};

struct alignas(16) Pack {
  u64 words[2];
};

template <typename Element>
INLINE Element loadElement(u64 at) {
  if (at % sizeof(Element) == 0) return *(const Element*)at;
  u64 bits = 0;
#pragma unroll 1
  for (u32 i = 0; i < sizeof(Element); i++) bits |= (u64) * (const u8*)(at + i) << 8 * i;
  return (Element)bits;
}

template <typename Element>
INLINE void storeElement(u64 at, Element value) {
  if (at % sizeof(Element) == 0) {
    *(Element*)at = value;
    return;
  }
#pragma unroll 1
  for (u32 i = 0; i < sizeof(Element); i++) *(u8*)(at + i) = (u8)((u64)value >> 8 * i);
}

template <typename Body>
INLINE void withFormat(u32 format, Body body) {
  switch (format) {
    case int8:
      return body(Integer<u8, u32>());
    case int16:
      return body(Integer<u16, u32>());
    case int32:
      return body(Integer<u32, u32>());
    case int64:
      return body(Integer<u64, u64>());
    case float8E4M3:
      return body(Float8E4M3());
    case float8E5M2:
      return body(Float8E5M2());
    case float16:
      return body(Float16());
    case bfloat16:
      return body(BFloat16());
    case float32:
      return body(Float32());
    default:
      return body(Float64());
  }
}

#define EACH_LOAD _Pragma("unroll") for (int load = 0; load < Loads; load++)

template <typename Unit>
INLINE void copyRange(const Move& m, u64 begin, u64 end) {
  enum { Loads = 4 };
  u64 from = m.from[0], stride = m.threads * sizeof(Unit);
#pragma unroll 1
  for (u64 at = begin + threadIdx.x * sizeof(Unit); at < end; at += Loads * stride) {
    Unit units[Loads] = {};
    EACH_LOAD if (at + load * stride < end) units[load] = *(const Unit*)(from + at + load * stride);
#pragma unroll 1
    for (u32 i = 0; i < m.destinations; i++) {
      u64 to = m.to[i];
      EACH_LOAD if (to != from && at + load * stride < end) * (Unit*)(to + at + load * stride) = units[load];
    }
  }
}

// Fold reduces up to 16 sources in the fixed order. A thread takes Loads runs of Bytes from four sources at a time: few
// blocks must keep a whole link busy.
template <typename F, int Bytes, int Loads>
struct Fold {
  typedef typename F::Element Element;
  enum { size = sizeof(Element), each = Bytes / size, lanes = each * Loads };
  struct Vector {
    typename F::Accumulator lane[lanes];
  };

  INLINE Vector widen(const Move& m, const Pack (&packs)[Loads]) {
    Vector v;
    EACH_LANE v.lane[i] =
        F::widen((Element)(packs[i / each].words[i % each * size / 8] >> i * size % Bytes % 8 * 8), m.flavor);
    return v;
  }

  INLINE Vector quartet(const Move& m, u32 first, u64 at, u64 end) {
    Pack packs[4][Loads] = {};
#pragma unroll
    for (int i = 0; i < 4; i++) {
      if (first + i >= m.sources) continue;
      u64 from = m.from[first + i];
      EACH_LOAD {
        u64 offset = at + load * m.threads * Bytes;
        if constexpr (Bytes == size) {
          packs[i][load].words[0] = loadElement<Element>(from + offset);
        } else if (offset < end) {
          packs[i][load] = *(const Pack*)(from + offset);
        }
      }
    }
    Vector v = widen(m, packs[0]);
    if (first + 1 < m.sources) v = combine(m, v, widen(m, packs[1]));
    if (first + 2 >= m.sources) return v;
    Vector right = widen(m, packs[2]);
    if (first + 3 < m.sources) right = combine(m, right, widen(m, packs[3]));
    return combine(m, v, right);
  }

  INLINE Vector combine(const Move& m, Vector a, Vector b) { return combineLanes<F, lanes>(m, a, b); }

  INLINE void run(const Move& m, u64 begin, u64 end) {
#pragma unroll 1
    for (u64 at = begin + threadIdx.x * Bytes; at < end; at += Loads * m.threads * Bytes) {
      Vector total = {}, third = {};
#pragma unroll 1
      for (u32 first = 0; first < m.sources; first += 4) {
        Vector v = quartet(m, first, at, end);
        if (first == 12) v = combine(m, third, v);
        if (first == 8 && m.sources > 12) {
          third = v;
        } else {
          total = first == 0 ? v : combine(m, total, v);
        }
      }
      if (m.divisor != 0) {
        EACH_LANE total.lane[i] = F::mean(total.lane[i], m.divisor, m.flavor);
      }
      Pack packs[Loads] = {};
      EACH_LANE packs[i / each].words[i % each * size / 8] |= (u64)F::round(total.lane[i]) << i * size % Bytes % 8 * 8;
#pragma unroll 1
      for (u32 i = 0; i < m.destinations; i++) {
        u64 to = m.to[i];
        EACH_LOAD {
          u64 offset = at + load * m.threads * Bytes;
          if constexpr (Bytes == size) {
            storeElement(to + offset, (Element)packs[load].words[0]);
          } else if (offset < end) {
            *(Pack*)(to + offset) = packs[load];
          }
        }
      }
    }
  }
};

// The driver compiles ten small functions much sooner than one large one.
template <typename F>
static __device__ __noinline__ void reduce(Move m, u64 packed) {
  enum { size = sizeof(typename F::Element) };
  Fold<F, 16, size == 1 ? 1 : 2>::run(m, 0, packed);
  Fold<F, size, 1>::run(m, packed, m.bytes);
}

INLINE void move(const Move& m, bool reduces, u32 format) {
  u32 bits = 0;
#pragma unroll 1
  for (u32 i = 0; i < m.sources; i++) bits |= (u32)m.from[i];
#pragma unroll 1
  for (u32 i = 0; i < m.destinations; i++) bits |= (u32)m.to[i];
  u64 packed = bits % 16 == 0 ? m.bytes / 16 * 16 : 0;
  if (reduces) return withFormat(format, [&](auto f) { reduce<decltype(f)>(m, packed); });
  u64 whole = bits % 4 == 0 ? m.bytes / 4 * 4 : 0;
  copyRange<Pack>(m, 0, packed);
  copyRange<u32>(m, packed, whole);
  copyRange<u8>(m, whole, m.bytes);
}

#endif
