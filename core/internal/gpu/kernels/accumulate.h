// Arithmetic on accumulators, which a schedule passes between its steps so that a result is rounded only once.
#ifndef GOCCL_ACCUMULATE_H_
#define GOCCL_ACCUMULATE_H_

#include "connection.h"

template <typename Body>
INLINE void withNarrowFloat(u32 format, Body body) {
  withFormat(format, [&](auto f) {
    typedef decltype(f) F;
    if constexpr (!F::bitwise && sizeof(typename F::Element) < sizeof(float)) body(f);
  });
}

// MixedFold is Fold for floats of 8 or 16 bits, where some sources or the result are float32 accumulators. A thread has
// Loads runs of Each elements in flight from each of four sources. Positions count elements.
template <int Each, int Loads>
struct MixedFold {
  enum { lanes = Each * Loads };
  struct Vector {
    float lane[lanes];
  };

  const Move& m;
  u32 format, partial;
  bool accumulates;

  METHOD u32 size(bool wide) const { return wide ? 4 : format < float16 ? 1 : 2; }

  METHOD void fetch(u32 source, u64 at, u64 end, Pack (&packs)[Loads]) const {
    if (source >= m.sources) return;
    u32 bytes = size(partial >> source & 1);
    EACH_LOAD {
      u64 first = at + load * m.threads * Each, addr = m.from[source] + first * bytes;
      if (first >= end) continue;
      if constexpr (Each == 1) {
        packs[load].words[0] = bytes == 4 ? *(const u32*)addr : bytes == 2 ? loadElement<u16>(addr) : *(const u8*)addr;
      } else if (bytes == 4) {
        packs[load] = *(const Pack*)addr;
      } else {
        packs[load].words[0] = bytes == 2 ? *(const u64*)addr : *(const u32*)addr;
      }
    }
  }

  METHOD Vector widen(u32 source, const Pack (&packs)[Loads]) const {
    Vector v = {};
    if (partial >> source & 1) {
      EACH_LANE v.lane[i] = __uint_as_float((u32)(packs[i / Each].words[i % Each / 2] >> i % Each % 2 * 32));
      return v;
    }
    withNarrowFloat(format, [&](auto f) {
      typedef typename decltype(f)::Element Element;
      EACH_LANE v.lane[i] = f.widen((Element)(packs[i / Each].words[0] >> i % Each * 8 * sizeof(Element)), plain);
    });
    return v;
  }

  METHOD Vector combine(Vector a, Vector b) const { return combineLanes<Float32, lanes>(m, a, b); }

  METHOD Vector pair(u32 first, const Pack (&a)[Loads], const Pack (&b)[Loads]) const {
    return first + 1 < m.sources ? combine(widen(first, a), widen(first + 1, b)) : widen(first, a);
  }

  METHOD void deliver(Vector v, u64 at, u64 end) const {
    Pack packs[Loads] = {};
    if (m.divisor != 0) {
      EACH_LANE v.lane[i] = Float32::mean(v.lane[i], m.divisor, plain);
    }
    if (accumulates) {
      EACH_LANE packs[i / Each].words[i % Each / 2] |= (u64)__float_as_uint(v.lane[i]) << i % Each % 2 * 32;
    } else {
      withNarrowFloat(format, [&](auto f) {
        EACH_LANE packs[i / Each].words[0] |= (u64)f.round(v.lane[i]) << i % Each * 8 * sizeof(f.round(0));
      });
    }
    u32 bytes = size(accumulates);
#pragma unroll 1
    for (u32 i = 0; i < m.destinations; i++) {
      EACH_LOAD {
        u64 first = at + load * m.threads * Each, addr = m.to[i] + first * bytes, word = packs[load].words[0];
        if (first >= end) continue;
        if (Each * bytes == 16) {
          *(Pack*)addr = packs[load];
        } else if (Each * bytes == 8) {
          *(u64*)addr = word;
        } else if (Each * bytes == 4) {
          *(u32*)addr = word;
        } else {
          storeWord(addr, bytes, word);
        }
      }
    }
  }

  METHOD void run(u64 begin, u64 end) const {
#pragma unroll 1
    for (u64 at = begin + threadIdx.x * Each; at < end; at += lanes * m.threads) {
      Vector total = {}, third = {};  // the latter is the third four sources, if a fourth four follow
#pragma unroll 1
      for (u32 first = 0; first < m.sources; first += 4) {
        Pack packs[4][Loads] = {};
#pragma unroll
        for (u32 i = 0; i < 4; i++) fetch(first + i, at, end, packs[i]);
        Vector v = pair(first, packs[0], packs[1]);
        if (first + 2 < m.sources) v = combine(v, pair(first + 2, packs[2], packs[3]));
        if (first == 12) v = combine(third, v);
        if (first == 8 && m.sources > 12) {
          third = v;
        } else {
          total = first == 0 ? v : combine(total, v);
        }
      }
      deliver(total, at, end);
    }
  }
};

// `partial` has a bit for each source of accumulators. The Move's bytes are those of elements.
static __device__ __noinline__ void reduceMixed(Move m, u32 format, u32 partial, bool accumulates) {
  u64 count = format < float16 ? m.bytes : m.bytes / 2, packed = allAligned(m) ? count / 4 * 4 : 0;
  MixedFold<4, 2>{m, format, partial, accumulates}.run(0, packed);
  MixedFold<1, 1>{m, format, partial, accumulates}.run(packed, count);
}

// Multiplies the one source by PreMulSum's factor, and gives the one destination accumulators.
static __device__ __noinline__ void scaleElements(Move m, u32 format, u64 scale, bool scaleIsAddress) {
  withFormat(format, [&](auto f) {
    typedef decltype(f) F;
    typedef typename F::Element Element;
    auto factor = scaleIsAddress ? F::widen(loadElement<Element>(scale), plain) : F::factor(scale);
#pragma unroll 1
    for (u32 i = threadIdx.x; i < m.bytes / sizeof(Element); i += m.threads) {
      auto value = F::times(F::widen(loadElement<Element>(m.from[0] + i * sizeof(Element)), m.flavor), factor);
      if constexpr (!F::bitwise && sizeof(Element) < sizeof(float)) {
        ((float*)m.to[0])[i] = value;
      } else {
        ((Element*)m.to[0])[i] = F::round(value);
      }
    }
  });
}

#endif
