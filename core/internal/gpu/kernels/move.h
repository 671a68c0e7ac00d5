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

enum { mostHeld = 8 };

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

// These take up to 8 bytes at any address.
INLINE u64 loadWord(u64 at, u32 bytes) {
  if (bytes >= 8 && at % 8 == 0) return *(const u64*)at;
  u64 word = 0;
#pragma unroll
  for (u32 i = 0; i < 8; i++) word |= i < bytes ? (u64) * (const u8*)(at + i) << 8 * i : 0;
  return word;
}

INLINE void storeWord(u64 at, u32 bytes, u64 word) {
  if (bytes >= 8) return storeElement(at, word);
#pragma unroll 1
  for (u32 i = 0; i < bytes; i++) *(u8*)(at + i) = (u8)(word >> 8 * i);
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

template <typename Unit, int Loads>
INLINE void copyRange(u64 from, const u64* destinations, u32 count, u64 begin, u64 end, u32 thread, u32 threads) {
  u64 stride = threads * sizeof(Unit);
#pragma unroll 1
  for (u64 at = begin + thread * sizeof(Unit); at < end; at += Loads * stride) {
    Unit units[Loads] = {};
    EACH_LOAD if (at + load * stride < end) units[load] = *(const Unit*)(from + at + load * stride);
#pragma unroll 1
    for (u32 i = 0; i < count; i++) {
      u64 to = destinations[i];
      EACH_LOAD if (to != from && at + load * stride < end) * (Unit*)(to + at + load * stride) = units[load];
    }
  }
}

// So many threads call this together. Each has Loads loads in flight.
template <int Loads>
INLINE void copyBytes(u64 from, const u64* destinations, u32 count, u64 bytes, u32 thread, u32 threads) {
  u32 bits = from;
#pragma unroll 1
  for (u32 i = 0; i < count; i++) bits |= (u32)destinations[i];
  u64 packed = bits % 16 == 0 ? bytes / 16 * 16 : 0, whole = bits % 4 == 0 ? bytes / 4 * 4 : 0;
  copyRange<Pack, Loads>(from, destinations, count, 0, packed, thread, threads);
  copyRange<u32, Loads>(from, destinations, count, packed, whole, thread, threads);
  copyRange<u8, Loads>(from, destinations, count, whole, bytes, thread, threads);
}

// Fold reduces up to 16 sources in the fixed order. Few blocks must keep a whole link busy, so a thread has Loads runs
// of Bytes in flight from each of four sources, or twice as many from each of two.
template <typename F, int Bytes, int Loads>
struct Fold {
  typedef typename F::Element Element;
  enum { size = sizeof(Element), each = Bytes / size, lanes = each * Loads };
  struct Vector {
    typename F::Accumulator lane[lanes];
  };

  INLINE void fetch(const Move& m, u32 source, u64 at, u64 end, Pack (&packs)[Loads]) {
    if (source >= m.sources) return;
    u64 from = m.from[source];
    EACH_LOAD {
      u64 offset = at + load * m.threads * Bytes;
      if constexpr (Bytes == size) {
        packs[load].words[0] = loadElement<Element>(from + offset);
      } else if (offset < end) {
        packs[load] = *(const Pack*)(from + offset);
      }
    }
  }

  INLINE Vector widen(const Move& m, const Pack (&packs)[Loads]) {
    Vector v;
    EACH_LANE v.lane[i] =
        F::widen((Element)(packs[i / each].words[i % each * size / 8] >> i * size % Bytes % 8 * 8), m.flavor);
    return v;
  }

  INLINE Vector combine(const Move& m, Vector a, Vector b) { return combineLanes<F, lanes>(m, a, b); }

  INLINE Vector pair(const Move& m, u32 first, const Pack (&a)[Loads], const Pack (&b)[Loads]) {
    return first + 1 < m.sources ? combine(m, widen(m, a), widen(m, b)) : widen(m, a);
  }

  // packs must be zero.
  INLINE void narrow(const Move& m, Vector v, Pack (&packs)[Loads]) {
    if (m.divisor != 0) {
      EACH_LANE v.lane[i] = F::mean(v.lane[i], m.divisor, m.flavor);
    }
    EACH_LANE packs[i / each].words[i % each * size / 8] |= (u64)F::round(v.lane[i]) << i * size % Bytes % 8 * 8;
  }

  // Reduces sources that a thread already holds, and leaves the result in the first.
  INLINE void inRegisters(const Move& m, Pack (&held)[mostHeld][Loads]) {
    Vector total = {};
#pragma unroll 1
    for (u32 first = 0; first < m.sources; first += 4) {
      Vector v = pair(m, first, held[0], held[1]);
      if (first + 2 < m.sources) v = combine(m, v, pair(m, first + 2, held[2], held[3]));
      total = first == 0 ? v : combine(m, total, v);
#pragma unroll
      for (int i = 0; i < 4; i++) EACH_LOAD held[i][load] = held[i + 4][load];
    }
    EACH_LOAD held[0][load] = {};
    narrow(m, total, held[0]);
  }

  INLINE void deliver(const Move& m, Vector v, u64 at, u64 end) {
    Pack packs[Loads] = {};
    narrow(m, v, packs);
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

  INLINE void run(const Move& m, u64 begin, u64 end) {
    bool twice = Bytes != size && m.sources <= 2;
    u32 stride = Loads * m.threads * Bytes;
#pragma unroll 1
    for (u64 at = begin + threadIdx.x * Bytes; at < end;) {
      Vector total = {}, spare = {};  // the third four sources, or the second run
#pragma unroll 1
      for (u32 first = 0; first < m.sources; first += 4) {
        Pack packs[4][Loads] = {};
        u32 second = twice ? 0 : first + 2;
        fetch(m, first, at, end, packs[0]), fetch(m, first + 1, at, end, packs[1]);
        fetch(m, second, at + twice * stride, end, packs[2]), fetch(m, second + 1, at + twice * stride, end, packs[3]);
        Vector v = pair(m, first, packs[0], packs[1]);
        if (second < m.sources) {
          Vector right = pair(m, second, packs[2], packs[3]);
          if (twice) {
            spare = right;
          } else {
            v = combine(m, v, right);
          }
        }
        if (first == 12) v = combine(m, spare, v);
        if (first == 8 && m.sources > 12) {
          spare = v;
        } else {
          total = first == 0 ? v : combine(m, total, v);
        }
      }
#pragma unroll 1
      for (u32 i = 0; i <= twice; i++, at += stride, total = spare) deliver(m, total, at, end);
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

INLINE bool allAligned(const Move& m) {
  u32 bits = 0;
#pragma unroll 1
  for (u32 i = 0; i < m.sources; i++) bits |= (u32)m.from[i];
#pragma unroll 1
  for (u32 i = 0; i < m.destinations; i++) bits |= (u32)m.to[i];
  return bits % 16 == 0;
}

INLINE void move(const Move& m, bool reduces, u32 format) {
  if (!reduces) return copyBytes<10>(m.from[0], m.to, m.destinations, m.bytes, threadIdx.x, m.threads);
  u64 packed = allAligned(m) ? m.bytes / 16 * 16 : 0;
  withFormat(format, [&](auto f) { reduce<decltype(f)>(m, packed); });
}

#endif
