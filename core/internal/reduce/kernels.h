// The kernels, written once. A file for each instruction set includes this template after defining:
//   KERNELS       the name of its table
//   NAME          its name for people
//   VECTOR_BYTES  16, 32 or 64
//   TARGET        the attribute that enables its instructions
//   CONVERTS_F16  1 if it goes on to define widen_f16 and narrow_f16
//   CONVERTS_F8   1 if it has also defined NARROW_F16, with a choice of rounding, and goes on to define min_u16
//   HAS_MASKS     1 if it goes on to define fix_nans_f32 and narrow_bf16, where compilers miss its mask registers
//   TESTS_NANS    1 if it goes on to define any_nan and join_halves, where a branch is cheaper than a selection
#include "convert.h"

// How far ahead of its loads a kernel prefetches each source, in bytes.
#define PREFETCH_DISTANCE 2048
#define CACHE_LINE 64

#define LONG_JOB (32 << 10)
#define STREAMS 4
#define RUN 256
#define STREAM_DISTANCE 512

// Choosing both ways round and merging the bits yields a NaN if either operand is one, and -0 for zeros of both signs.
#define FLOAT_MIN(real, a, b) (SELECT(vec, (real)(a) < (real)(b), a, b) | SELECT(vec, (real)(b) < (real)(a), b, a))
#define FLOAT_MAX(real, a, b) ((vec)(-(real)FLOAT_MIN(real, -(real)(a), -(real)(b))))

#define FLOAT_OP(real)                        \
  (op == SUM       ? (vec)((real)a + (real)b) \
   : op == PRODUCT ? (vec)((real)a * (real)b) \
   : op == MIN     ? FLOAT_MIN(real, a, b)    \
                   : FLOAT_MAX(real, a, b))

#define INTEGER_OP(lanes)                                          \
  (vec)(op == SUM       ? (lanes)a + (lanes)b                      \
        : op == PRODUCT ? (lanes)a * (lanes)b                      \
        : op == MIN     ? SELECT(lanes, (lanes)a < (lanes)b, a, b) \
                        : SELECT(lanes, (lanes)a > (lanes)b, a, b))

// Signed types come here only to be compared, so nothing overflows.
INLINE vec apply(enum type type, enum op op, vec a, vec b) {
  if (op == AND) return a & b;
  if (op == OR) return a | b;
  if (op == XOR) return a ^ b;
  if (type == I8) return INTEGER_OP(vi8);
  if (type == U8) return INTEGER_OP(vu8);
  if (type == I16) return INTEGER_OP(vi16);
  if (type == U16) return INTEGER_OP(vu16);
  if (type == I32) return INTEGER_OP(vi32);
  if (type == U32) return INTEGER_OP(vu32);
  if (type == I64) return INTEGER_OP(vi64);
  if (type == U64) return INTEGER_OP(vu64);
  if (type == F64) return FLOAT_OP(vf64);
  return FLOAT_OP(vf32);
}

INLINE wide combine(enum type type, enum op op, wide a, wide b) {
  UNROLLED for (int k = 0; k < growth(type); k++) a.v[k] = apply(type, op, a.v[k], b.v[k]);
  return a;
}

INLINE wide scale(enum type type, wide x, uint64_t factor) {
  const vec all = type == U8                   ? (vec)SPLAT(vu8, (uint8_t)factor)
                  : type == U16                ? (vec)SPLAT(vu16, (uint16_t)factor)
                  : type == U64 || type == F64 ? (vec)SPLAT(vu64, factor)
                                               : SPLAT(vu32, (uint32_t)factor);
  return combine(type, PRODUCT, x, (wide){{all, all, all, all}});
}

// How to divide an average, worked out once. The reciprocal of a power of two is exact, so multiplying by it gives the
// quotient's bits sooner.
struct division {
  bool needed, by_reciprocal;
  vec operand;
};

INLINE struct division division_of(const struct job* job, enum type type, enum op op) {
  const int64_t n = job->divisor;
  struct division d = {.needed = op == SUM && n > 1, .by_reciprocal = (n & (n - 1)) == 0};
  if (d.needed) {
    const double operand = d.by_reciprocal ? 1.0 / n : n;
    d.operand = type == F64 ? (vec)SPLAT(vf64, operand) : (vec)SPLAT(vf32, (float)operand);
  }
  return d;
}

#define FLOAT_DIVIDE(real, x) (vec)(d.by_reciprocal ? (real)(x) * (real)d.operand : (real)(x) / (real)d.operand)

// finish turns the root of the tree into elements.
INLINE vec finish(const struct job* job, enum type type, struct division d, wide x) {
  if (!d.needed) return narrow(type, x);
  if (accumulates_f32(type)) {
    UNROLLED for (int k = 0; k < growth(type); k++) x.v[k] = FLOAT_DIVIDE(vf32, x.v[k]);
  } else if (type == F64) {
    x.v[0] = FLOAT_DIVIDE(vf64, x.v[0]);
  } else {
    vec integers = x.v[0];
    goccl_reduce_divide(job, &integers, sizeof integers);
    x.v[0] = integers;
  }
  return narrow(type, x);
}

// claim prefetches for writing. What a kernel reads is nearly always written next, by this core: an in-place buffer, or
// a slot that will carry the answer. Reading it first would cost a second exchange with the core that last wrote it.
INLINE void claim(uintptr_t address) { __builtin_prefetch((const char*)address, 1); }

// A core fetches more from memory in several streams than in one, since it has a prefetcher for each. So a long job is
// walked in runs, which take turns among its quarters.
struct walk {
  size_t end, run, quarter, distance;
};

INLINE struct walk walk_of(size_t start, size_t end) {
  if (start > 0 || end < LONG_JOB) return (struct walk){end, end - start, 0, PREFETCH_DISTANCE};
  // Quarters that are whole pages apart would share the cache's sets.
  return (struct walk){end, RUN, (end / STREAMS & -4096) - 1024, STREAM_DISTANCE};
}

// run_at is where the run begins that follows so many bytes.
INLINE size_t run_at(struct walk w, size_t done) {
  return done < STREAMS * w.quarter ? done / RUN % STREAMS * w.quarter + done / (RUN * STREAMS) * RUN : done;
}

#define EACH_STEP(w, start, bytes)                          \
  for (size_t done_ = start; done_ < w.end; done_ += w.run) \
    for (size_t at = run_at(w, done_), stop_ = at + w.run < w.end ? at + w.run : w.end; at < stop_; at += bytes)

// Prefetching stops at the job's end: what follows may be a slot that another core is writing.
INLINE size_t ahead(size_t at, size_t distance, size_t end) { return at + distance < end ? at + distance : at; }

// claim_start covers what ahead never reaches.
INLINE void claim_start(uintptr_t address, struct walk w) {
  for (size_t stream = 0; stream < (w.quarter ? STREAMS : 1); stream++) {
    for (size_t at = 0; at < w.end && at < w.distance; at += CACHE_LINE) claim(address + stream * w.quarter + at);
  }
}

// Where one step of an unrolled kernel reads.
struct step {
  size_t at, prefetch_at;
  ptrdiff_t bytes;
};

// The fixed order for at most 1, 2, 4 and 8 inputs.
INLINE wide tree_1(enum type type, enum op op, const struct source* inputs, int n, struct step step) {
  (void)op, (void)n;
  claim(inputs[0].address + step.prefetch_at);
  return widen(type, inputs[0].address + step.at, step.bytes);
}
#define DEFINE_TREE(whole, half)                                                                               \
  INLINE wide tree_##whole(enum type type, enum op op, const struct source* inputs, int n, struct step step) { \
    const wide left = tree_##half(type, op, inputs, n, step);                                                  \
    if (n <= half) return left;                                                                                \
    return combine(type, op, left, tree_##half(type, op, inputs + half, n - half, step));                      \
  }
DEFINE_TREE(2, 1)
DEFINE_TREE(4, 2)
DEFINE_TREE(8, 4)

// result_of_2 and result_of_8 give one vector of results from at most so many inputs.
INLINE vec result_of_2(const struct job* job, enum type type, enum op op, const struct source* inputs, int n,
                       struct division division, struct step step) {
#if CONVERTS_F8
  if (growth(type) == 4 && op == SUM && n == 2 && !division.needed) {
    claim(inputs[0].address + step.prefetch_at), claim(inputs[1].address + step.prefetch_at);
    const vec a = load(inputs[0].address + step.at, step.bytes), b = load(inputs[1].address + step.at, step.bytes);
    return add_f8(type, (vu16)a, (vu16)b);
  }
#endif
  return finish(job, type, division, tree_2(type, op, inputs, n, step));
}

INLINE vec result_of_8(const struct job* job, enum type type, enum op op, const struct source* inputs, int n,
                       struct division division, struct step step) {
  return finish(job, type, division, tree_8(type, op, inputs, n, step));
}

// An unrolled kernel runs a direct job whose number of sources, n, is a constant, with all of its tree in registers.
// Stores may alias anything, so it first copies what it needs out of the job.
#define DEFINE_UNROLLED(name, result_of)                                                                          \
  INLINE size_t name(const struct job* job, size_t start, enum type type, enum op op, int n, size_t output_count, \
                     struct division division) {                                                                  \
    const struct walk walk = walk_of(start, job->bytes & -VECTOR_BYTES);                                          \
    const uintptr_t *const outputs = job->destinations, first = outputs[0], last = outputs[output_count - 1];     \
    struct source inputs[8];                                                                                      \
    UNROLLED for (int i = 0; i < n; i++) inputs[i].address = job->sources[i].address;                             \
    UNROLLED for (int i = 0; i < n; i++) claim_start(inputs[i].address, walk);                                    \
    EACH_STEP(walk, start, VECTOR_BYTES) {                                                                        \
      const struct step step = {at, ahead(at, walk.distance, walk.end), VECTOR_BYTES};                            \
      const vec result = result_of(job, type, op, inputs, n, division, step);                                     \
      store(first + at, result, VECTOR_BYTES);                                                                    \
      for (size_t i = 1; i < output_count - 1; i++) store(outputs[i] + at, result, VECTOR_BYTES);                 \
      if (output_count > 1) store(last + at, result, VECTOR_BYTES);                                               \
    }                                                                                                             \
    return walk.end;                                                                                              \
  }
// Two copies, because compiling the larger tree into every kernel, only to prune it, is slow.
DEFINE_UNROLLED(unrolled_pair, result_of_2)
DEFINE_UNROLLED(unrolled_many, result_of_8)

// read_source returns the accumulators of one vector of elements.
INLINE wide read_source(const struct job* job, size_t at, enum type type, enum op op, struct source source) {
  const ptrdiff_t left = job->bytes - at;
  const int stride = source.partial ? growth(type) : 1;
  claim(source.address + ahead(at, PREFETCH_DISTANCE, job->bytes) * stride);
  if (stride == 1) {
    const wide x = widen(type, source.address + at, left);
    return op == SUM && job->scaled && !source.partial ? scale(type, x, job->scale) : x;
  }
  wide x = {0};
  UNROLLED for (int k = 0; k < growth(type); k++) {
    x.v[k] = load(source.address + at * stride + k * VECTOR_BYTES, left * stride - k * VECTOR_BYTES);
  }
  return from_element_order(type, x);
}

INLINE void write_destinations(const struct job* job, size_t at, int stride, wide x) {
  const ptrdiff_t left = job->bytes - at;
  for (size_t i = 0; i < job->destination_count; i++) {
    const uintptr_t address = job->destinations[i] + at * stride;
    UNROLLED for (int k = 0; k < stride; k++)
        store(address + k * VECTOR_BYTES, x.v[k], left * stride - k * VECTOR_BYTES);
  }
}

// general runs any job. The fixed order is that of counting in binary: each carry joins two subtrees of equal size,
// and those that remain at the end are joined from the smallest up.
INLINE size_t general(const struct job* shared, size_t at, enum type type, enum op op) {
  const struct job job = *shared;
  const size_t end = TAKES_TAILS ? job.bytes : job.bytes & -VECTOR_BYTES, last = job.source_count - 1;
  const struct division division = division_of(shared, type, op);
  vec subtrees[64][4];
  for (; at < end; at += VECTOR_BYTES) {
    wide x;
    size_t depth = 0;
    for (size_t i = 0;; i++) {
      x = read_source(&job, at, type, op, job.sources[i]);
      for (size_t carries = i == last ? depth : (size_t)__builtin_ctzl(~i); carries > 0; carries--) {
        depth--;
        UNROLLED for (int k = 0; k < growth(type); k++) x.v[k] = apply(type, op, subtrees[depth][k], x.v[k]);
      }
      if (i == last) break;
      UNROLLED for (int k = 0; k < growth(type); k++) subtrees[depth][k] = x.v[k];
      depth++;
    }
    if (job.final) {
      write_destinations(&job, at, 1, (wide){{finish(shared, type, division, x)}});
    } else {
      write_destinations(&job, at, growth(type), to_element_order(type, x));
    }
  }
  return at;
}

// by_eights keeps this many bytes of accumulators for each level of its tree, and has room for this many levels.
#define LEVEL_BYTES 4096
#define LEVELS 5

// by_eights runs a direct sum of up to 256 sources. It counts in binary as general does, but in subtrees of eight. Each
// subtree is summed for a whole run before the next, because the lines of more sources than that evict each other from
// the cache.
INLINE size_t by_eights(const struct job* shared, size_t start, enum type type) {
  const struct job job = *shared;
  const size_t end = job.bytes & -VECTOR_BYTES, last = (job.source_count - 1) / 8, run = LEVEL_BYTES / growth(type);
  if (last >> LEVELS) return start;
  const struct division division = division_of(shared, type, SUM);
  vec subtrees[LEVELS][LEVEL_BYTES / VECTOR_BYTES];
  for (; start < end; start += run) {
    const size_t stop = start + run < end ? start + run : end;
    size_t depth = 0;
    for (size_t i = 0; i <= last; i++) {
      const int n = i < last ? 8 : job.source_count - 8 * last;
      const size_t level = i < last ? depth - __builtin_ctzl(~i) : 0;  // where the carries end
      struct source inputs[8];
      UNROLLED for (int k = 0; k < 8; k++) inputs[k].address = job.sources[8 * i + (k < n ? k : 0)].address;
      for (size_t at = start, place = 0; at < stop; at += VECTOR_BYTES, place += growth(type)) {
        wide x = tree_8(type, SUM, inputs, n, (struct step){at, ahead(at, STREAM_DISTANCE, end), VECTOR_BYTES});
        for (size_t left = depth; left-- > level;) {
          UNROLLED for (int k = 0; k < growth(type); k++) x.v[k] = apply(type, SUM, subtrees[left][place + k], x.v[k]);
        }
        if (i == last) {
          write_destinations(&job, at, 1, (wide){{finish(shared, type, division, x)}});
        } else {
          UNROLLED for (int k = 0; k < growth(type); k++) subtrees[level][place + k] = x.v[k];
        }
      }
      depth = level + 1;
    }
  }
  return end;
}

// Training spends its time in sums of three types. Those are unrolled for up to 8 sources, and two ranks get loops
// without a branch.
INLINE size_t training_sum(const struct job* job, size_t at, enum type type) {
  const size_t n = job->source_count, outputs = job->destination_count;
  const struct division d = division_of(job, type, SUM), none = {0}, exact = {true, true, d.operand};
  if (n == 2 && !d.needed && outputs == 1) return unrolled_pair(job, at, type, SUM, 2, 1, none);
  if (n == 2 && !d.needed && outputs == 2) return unrolled_pair(job, at, type, SUM, 2, 2, none);
  if (n == 2 && d.by_reciprocal && outputs == 1) return unrolled_pair(job, at, type, SUM, 2, 1, exact);
  if (n == 2 && d.by_reciprocal && outputs == 2) return unrolled_pair(job, at, type, SUM, 2, 2, exact);
  if (n == 2) return unrolled_pair(job, at, type, SUM, 2, outputs, d);
  if (n == 3) return unrolled_many(job, at, type, SUM, 3, outputs, d);
  if (n == 4) return unrolled_many(job, at, type, SUM, 4, outputs, d);
  if (n == 5) return unrolled_many(job, at, type, SUM, 5, outputs, d);
  if (n == 6) return unrolled_many(job, at, type, SUM, 6, outputs, d);
  if (n == 7) return unrolled_many(job, at, type, SUM, 7, outputs, d);
  if (n == 8) return unrolled_many(job, at, type, SUM, 8, outputs, d);
  return n > 8 ? by_eights(job, at, type) : at;
}

#define OUTLINE static __attribute__((noinline)) TARGET
OUTLINE size_t sum_f32(const struct job* job, size_t at) { return training_sum(job, at, F32); }
OUTLINE size_t sum_f16(const struct job* job, size_t at) { return CONVERTS_F16 ? training_sum(job, at, F16) : at; }
OUTLINE size_t sum_bf16(const struct job* job, size_t at) { return training_sum(job, at, BF16); }

INLINE size_t run(const struct job* job, size_t at, enum type type, enum op op) {
  const bool pair = job->direct && job->source_count == 2;
  if (job->direct && job->bytes - at >= VECTOR_BYTES) {
    if (op == SUM && (type == F32 || type == F16 || type == BF16)) {
      at = type == F32 ? sum_f32(job, at) : type == F16 ? sum_f16(job, at) : sum_bf16(job, at);
    } else if (pair && (growth(type) < 4 || (op == SUM && CONVERTS_F8))) {
      at = unrolled_pair(job, at, type, op, 2, job->destination_count, division_of(job, type, op));
    } else if (op == SUM && growth(type) == 4 && CONVERTS_F8) {
      at = by_eights(job, at, type);
    }
  }
  const ptrdiff_t left = job->bytes - at;
  if (left < (TAKES_TAILS ? 1 : VECTOR_BYTES)) return at;
  // Summing a scalar or two is all latency, so it skips the general loop's set-up.
  if (TAKES_TAILS && op == SUM && pair && left < VECTOR_BYTES) {
    const wide sum = tree_2(type, op, job->sources, 2, (struct step){at, at, left});
    write_destinations(job, at, 1, (wide){{finish(job, type, division_of(job, type, op), sum)}});
    return job->bytes;
  }
  return general(job, at, type, op);
}

// The pairs that dispatch.c leaves.
// clang-format off
#define ORDERED(f, type) f(type, MAX) f(type, MIN)
#define NUMERIC(f, type) f(type, SUM) f(type, PRODUCT) ORDERED(f, type)
#define BITWISE(f, type) f(type, AND) f(type, OR) f(type, XOR)
#define EACH_KERNEL(f)                                                                             \
  ORDERED(f, I8) ORDERED(f, I16) ORDERED(f, I32) ORDERED(f, I64)                                   \
  NUMERIC(f, U8) NUMERIC(f, U16) NUMERIC(f, U32) NUMERIC(f, U64) BITWISE(f, U8) BITWISE(f, BOOL)   \
  NUMERIC(f, F64) NUMERIC(f, F32) NUMERIC(f, F16) NUMERIC(f, BF16) NUMERIC(f, E4M3) NUMERIC(f, E5M2)
// clang-format on

#define DEFINE_KERNEL(type, op) \
  static TARGET size_t kernel_##type##_##op(const struct job* job, size_t at) { return run(job, at, type, op); }
#define LIST_KERNEL(type, op) [type][op] = kernel_##type##_##op,

#ifdef __x86_64__
// stream writes whole lines without reading them first.
INLINE void stream(uintptr_t to, uintptr_t from, size_t bytes) {
  const size_t head = -to % CACHE_LINE;
  memcpy((char*)to, (const char*)from, head);
  to += head, from += head, bytes -= head;
  const size_t end = bytes & -CACHE_LINE;
  const struct walk walk = walk_of(0, end);
  claim_start(from, walk);
  EACH_STEP(walk, 0, CACHE_LINE) {
    claim(from + ahead(at, walk.distance, end));
    UNROLLED for (size_t k = 0; k < CACHE_LINE; k += VECTOR_BYTES) {
      const vec x = load(from + at + k, VECTOR_BYTES);
#if VECTOR_BYTES == 16
      __asm__("movntdq %1, %0" : "=m"(*(vec*)(to + at + k)) : "x"(x));
#else
      __asm__("vmovntdq %1, %0" : "=m"(*(vec*)(to + at + k)) : "v"(x));
#endif
    }
  }
  __asm__ volatile("sfence" ::: "memory");
  memcpy((char*)to + end, (const char*)from + end, bytes - end);
}
#endif

// bytes is at least a cache line.
static TARGET void copy(uintptr_t to, uintptr_t from, size_t bytes, uint8_t destination) {
#ifdef __x86_64__
  if (destination == TO_MEMORY) {
    stream(to, from, bytes);
    return;
  }
#endif
  const size_t end = bytes & -CACHE_LINE;
  const struct walk walk = walk_of(0, end);
  claim_start(from, walk);
  EACH_STEP(walk, 0, CACHE_LINE) {
    claim(from + ahead(at, walk.distance, end));
    if (destination != TO_CACHED) claim(to + ahead(at, walk.distance, end));
    UNROLLED for (size_t k = 0; k < CACHE_LINE; k += VECTOR_BYTES) {
      store(to + at + k, load(from + at + k, VECTOR_BYTES), VECTOR_BYTES);
    }
  }
  memcpy((char*)to + end, (const char*)from + end, bytes - end);
}

EACH_KERNEL(DEFINE_KERNEL)
const struct kernels KERNELS = {NAME, VECTOR_BYTES, copy, {EACH_KERNEL(LIST_KERNEL)}};
