// The kernels of the executor for ranks sharing a GPU. `make kernels` compiles them to kernels.ptx; kernels.go mirrors
// their arguments. They include no header of the toolkit, and use no local memory, which the driver would reserve for
// every thread that the GPU can hold. The operator is a run-time value: memory is the limit, and a small module
// compiles quickly.

#include "formats.h"
#include "hold.h"
#include "quantize.h"

enum { maxRanks = 64, singleBlockRanks = 8, tableWords = 240, threads = 256 };

template <int Most>
struct Signal {
  volatile u32* active;
  const volatile u32* failed;
  Hold hold;
  u64 count;
  volatile u32* flags[Most];
  u32 values[Most];
};

// Work is a table of jobs of one shape, one for each blockIdx.y. A job is its length in bytes, the addresses of its
// sources, and those of its destinations. For preMulSum, the table ends with a factor for each source.
struct Work {
  const u64* decision;  // Do nothing if it holds `refusal`.
  u64 refusal;
  u64 factorIsAddress;  // a bit for each source
  u8 sources, destinations, op, flavor;
  u8 widening;  // If it is not zero, a reduction writes float32 accumulators, to one destination.
  // If it has flags, the launch is one block and a whole call, which opens its own gate and raises them.
  Signal<singleBlockRanks> singleBlock;
  u64 table[tableWords];
};

struct Gate {
  volatile u32* active;
  const volatile u32* failed;
  u64* decision;
  u64 refusal;
};

struct Guard {
  Hold hold;
  const volatile u32* flag;  // null if the call is known to have failed
  u32 value;
};

struct Stamps {
  u64 count;
  volatile u64* at[maxRanks];
};

#define KERNEL extern "C" __global__ void __launch_bounds__(threads)

// This precedes all that touches other ranks' memory. An aborting rank sets `failed` and then reads `active`, so either
// it sees that kernels may be running, or they do nothing.
INLINE bool refused(volatile u32* active, const volatile u32* failed) {
  *active = 1;
  __threadfence_system();
  return *failed;
}

// This follows such work. After a failure it raises no flag: each rank ends its own streams' waits itself.
template <int Most>
INLINE void raiseAll(const Signal<Most>& s) {
  *s.active = 0;
  if (*s.failed) return holdStream(s.hold);
#pragma unroll 1
  for (u64 i = 0; i < s.count; i++) {
    // The last flag is the launcher's own. Once it is up, the launcher may exit.
    if (i == 0 || i + 1 == s.count) __threadfence_system();
    *s.flags[i] = s.values[i];
  }
}

KERNEL openGate(const __grid_constant__ Gate g) {
  if (refused(g.active, g.failed)) *g.decision = g.refusal;
}

KERNEL raiseFlags(const __grid_constant__ Signal<maxRanks> s) { raiseAll(s); }

// This follows a stream's wait for a call. A failure ends that wait too, but leaves the flag's count short of its
// value.
KERNEL guardStream(const __grid_constant__ Guard g) {
  if (!g.flag || (int)(*g.flag - g.value) < 0) holdStream(g.hold);
}

// This goes on both sides of a call's kernels, if the call is traced.
KERNEL stampTime(const __grid_constant__ Stamps s) {
  u64 time = now();
#pragma unroll 1
  for (u64 i = 0; i < s.count; i++) *s.at[i] = time;
}

// Chunk is what one thread moves at a time: Bytes, or fewer at either end of a job.
template <int Bytes>
struct alignas(Bytes) Chunk {
  u64 words[Bytes / 8];
};

template <typename Unit, int Bytes>
INLINE Chunk<Bytes> gatherUnits(u64 at, u32 length) {
  u64 low = 0, high = 0;
#pragma unroll 1
  for (u32 i = 0; i < length; i += sizeof(Unit)) {
    u64 unit = (u64) * (const Unit*)(at + i) << i % 8 * 8;
    if (i < 8) {
      low |= unit;
    } else {
      high |= unit;
    }
  }
  Chunk<Bytes> c;
  c.words[Bytes / 8 - 1] = high;
  c.words[0] = low;
  return c;
}

template <typename Unit, int Bytes>
INLINE void scatterUnits(u64 at, u32 length, Chunk<Bytes> c) {
  u64 low = c.words[0], high = c.words[Bytes / 8 - 1];
#pragma unroll 1
  for (u32 i = 0; i < length; i += sizeof(Unit)) *(Unit*)(at + i) = (Unit)((i < 8 ? low : high) >> i % 8 * 8);
}

template <int Bytes>
INLINE Chunk<Bytes> load(u64 at, u32 length) {
  if (length == Bytes && at % Bytes == 0) return *(const Chunk<Bytes>*)at;
  if ((at | length) % 4 == 0) return gatherUnits<u32, Bytes>(at, length);
  return gatherUnits<u8, Bytes>(at, length);
}

template <int Bytes>
INLINE void store(u64 at, u32 length, Chunk<Bytes> c) {
  if (length == Bytes && at % Bytes == 0) {
    *(Chunk<Bytes>*)at = c;
  } else if ((at | length) % 4 == 0) {
    scatterUnits<u32>(at, length, c);
  } else {
    scatterUnits<u8>(at, length, c);
  }
}

// Calls body(job, offset, length) for this thread's chunks, where job indexes the first source in the table. Chunks
// are aligned with the first destination, if whole elements allow it.
template <int Bytes, int ElementSize, typename Body>
INLINE void forChunks(const Work& w, Body body) {
  bool singleBlock = w.singleBlock.count != 0, leads = threadIdx.x == 0;
  bool idle = singleBlock ? __syncthreads_or(leads && refused(w.singleBlock.active, w.singleBlock.failed))
                          : *w.decision == w.refusal;
  u32 job = blockIdx.y * (1 + w.sources + w.destinations) + 1;
  u64 anchor = w.table[job + w.sources];
  u64 skew = anchor % ElementSize == 0 ? anchor % Bytes : 0;
  u64 end = idle ? 0 : skew + w.table[job - 1], stride = (u64)gridDim.x * blockDim.x * Bytes;
#pragma unroll 1
  for (u64 at = ((u64)blockIdx.x * blockDim.x + threadIdx.x) * Bytes; at < end; at += stride) {
    u64 first = at < skew ? skew : at, last = at + Bytes < end ? at + Bytes : end;
    body(job, first - skew, (u32)(last - first));
  }
  if (!singleBlock) return;
  __syncthreads();
  if (!leads) return;
  __threadfence_system();
  raiseAll(w.singleBlock);
}

KERNEL copyBytes(const __grid_constant__ Work w) {
  forChunks<16, 1>(w, [&](u32 job, u64 offset, u32 length) {
    u64 from = w.table[job];
    Chunk<16> c = load<16>(from + offset, length);
#pragma unroll 1
    for (u32 i = 1; i <= w.destinations; i++) {
      if (w.table[job + i] != from) store(w.table[job + i] + offset, length, c);
    }
  });
}

// Two copies, each of which may overwrite the other's source.
KERNEL swapBytes(const __grid_constant__ Work w) {
  forChunks<16, 1>(w, [&](u32 job, u64 offset, u32 length) {
    Chunk<16> a = load<16>(w.table[job] + offset, length), b = load<16>(w.table[job + 1] + offset, length);
    store(w.table[job + 2] + offset, length, a);
    store(w.table[job + 3] + offset, length, b);
  });
}

// Reduction combines the sources of every job in the fixed order.
template <typename F>
struct Reduction {
  typedef typename F::Element Element;
  typedef typename F::Accumulator Accumulator;
  // Eight lanes at most, and a level for each pair of ranks that can wait for its sibling, fit in registers.
  enum { size = sizeof(Element), bytes = size == 1 ? 8 : 16, lanes = bytes / size, levels = 5 };
  struct Vector {
    Accumulator lane[lanes];
  };

  INLINE Vector operand(const Work& w, u32 source, Chunk<bytes> c) {
    Vector v;
    EACH_LANE v.lane[i] = F::widen((Element)(c.words[i * size / 8] >> i * size % 8 * 8), w.flavor);
    if (w.op == preMulSum) {
      u64 given = w.table[tableWords - w.sources + source];
      Accumulator factor = F::factor(given);
      if (w.factorIsAddress >> source & 1) factor = F::widen((Element)gatherUnits<u8, 8>(given, size).words[0], plain);
      EACH_LANE v.lane[i] = F::times(v.lane[i], factor);
    }
    return v;
  }

  INLINE Vector combine(const Work& w, Vector a, Vector b) { return combineLanes<F, lanes>(w, a, b); }

  // Takes the sources in pairs, and merges finished subtrees as a binary counter carries. The stack shifts, because
  // indexing it at run time would move it out of registers.
  INLINE Vector fold(const Work& w, u32 job, u64 offset, u32 length) {
    Vector stack[levels] = {};
#pragma unroll 1
    for (u32 source = 0;; source += 2) {
      bool paired = source + 1 < w.sources, last = source + 2 >= w.sources;
      Chunk<bytes> left = load<bytes>(w.table[job + source] + offset, length), right = left;
      if (paired) right = load<bytes>(w.table[job + source + 1] + offset, length);
      Vector v = operand(w, source, left);
      if (paired) v = combine(w, v, operand(w, source + 1, right));
      u32 pair = source / 2;
#pragma unroll 1
      for (u32 carries = last ? pair : pair & ~(pair + 1); carries != 0; carries &= carries - 1) {
        v = combine(w, stack[0], v);
#pragma unroll
        for (int level = 1; level < levels; level++) stack[level - 1] = stack[level];
      }
      if (last) return v;
#pragma unroll
      for (int level = levels - 1; level > 0; level--) stack[level] = stack[level - 1];
      stack[0] = v;
    }
  }

  INLINE void storeAccumulators(u64 at, u32 length, Vector v) {
#pragma unroll
    for (u32 half = 0; half < 2; half++) {
      Chunk<16> c = {};
#pragma unroll
      for (u32 i = 0; i < 4; i++) c.words[i / 2] |= (u64)__float_as_uint(v.lane[4 * half + i]) << i % 2 * 32;
      if (16 * half < length) store(at + 16 * half, length - 16 * half < 16 ? length - 16 * half : 16, c);
    }
  }

  INLINE void run(const Work& w) {
    forChunks<bytes, size>(w, [&](u32 job, u64 offset, u32 length) {
      Vector v = fold(w, job, offset, length);
      if constexpr (!F::bitwise && size < 4) {
        if (w.widening)
          return storeAccumulators(w.table[job + w.sources] + offset * (4 / size), length * (4 / size), v);
      }
      if (w.op == average) {
        EACH_LANE v.lane[i] = F::mean(v.lane[i], w.sources, w.flavor);
      }
      Chunk<bytes> c = {};
      EACH_LANE c.words[i * size / 8] |= (u64)F::round(v.lane[i]) << i * size % 8 * 8;
#pragma unroll 1
      for (u32 i = 0; i < w.destinations; i++) store(w.table[job + w.sources + i] + offset, length, c);
    });
  }
};

KERNEL reduceInt8(const __grid_constant__ Work w) { Reduction<Integer<u8, u32>>::run(w); }
KERNEL reduceInt16(const __grid_constant__ Work w) { Reduction<Integer<u16, u32>>::run(w); }
KERNEL reduceInt32(const __grid_constant__ Work w) { Reduction<Integer<u32, u32>>::run(w); }
KERNEL reduceInt64(const __grid_constant__ Work w) { Reduction<Integer<u64, u64>>::run(w); }
KERNEL reduceFloat8E4M3(const __grid_constant__ Work w) { Reduction<Float8E4M3>::run(w); }
KERNEL reduceFloat8E5M2(const __grid_constant__ Work w) { Reduction<Float8E5M2>::run(w); }
KERNEL reduceFloat16(const __grid_constant__ Work w) { Reduction<Float16>::run(w); }
KERNEL reduceBFloat16(const __grid_constant__ Work w) { Reduction<BFloat16>::run(w); }
KERNEL reduceFloat32(const __grid_constant__ Work w) { Reduction<Float32>::run(w); }
KERNEL reduceFloat64(const __grid_constant__ Work w) { Reduction<Float64>::run(w); }

KERNEL quantizeFloat16(const __grid_constant__ Quantize q) { quantize<Float16>(q); }
KERNEL quantizeBFloat16(const __grid_constant__ Quantize q) { quantize<BFloat16>(q); }
KERNEL quantizeFloat32(const __grid_constant__ Quantize q) { quantize<Float32>(q); }
