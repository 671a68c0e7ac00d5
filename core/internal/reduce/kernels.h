// The kernels, written once. A file for each instruction set includes this template after defining:
//   KERNELS       the name of its table
//   NAME          its name for people
//   VECTOR_BYTES  16, 32 or 64
//   TARGET        the attribute that enables its instructions
//   CONVERTS_F16  1 if it goes on to define widen_f16 and narrow_f16
#include "convert.h"

// How far ahead of its loads a kernel prefetches each source, in bytes.
#define PREFETCH_DISTANCE 1024

// The most sources that a kernel combines in registers.
#define MAX_UNROLLED 8

// Choosing both ways round and merging the bits yields a NaN if either operand is one, and -0 for zeros of both signs.
#define FLOAT_MIN(real, a, b) \
  (SELECT(vec, (real)(a) < (real)(b), a, b) | SELECT(vec, (real)(b) < (real)(a), b, a))
#define FLOAT_MAX(real, a, b) ((vec)(-(real)FLOAT_MIN(real, -(real)(a), -(real)(b))))

#define FLOAT_OP(real)                  \
  (op == SUM       ? (vec)((real)a + (real)b) \
   : op == PRODUCT ? (vec)((real)a * (real)b) \
   : op == MIN     ? FLOAT_MIN(real, a, b)    \
                   : FLOAT_MAX(real, a, b))

#define INTEGER_OP(lanes)                                      \
  (vec)(op == SUM       ? (lanes)a + (lanes)b                    \
        : op == PRODUCT ? (lanes)a * (lanes)b                    \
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

// The reciprocal of a power of two is exact, so multiplying by it gives the quotient's bits sooner.
#define FLOAT_DIVIDE(real, element, x) \
  (vec)((divisor & (divisor - 1)) == 0 ? (real)(x) * (1 / (element)divisor) : (real)(x) / (element)divisor)

INLINE wide divide(const struct job *job, enum type type, wide x, int64_t divisor) {
  if (accumulates_f32(type)) {
    UNROLLED for (int k = 0; k < growth(type); k++) x.v[k] = FLOAT_DIVIDE(vf32, float, x.v[k]);
  } else if (type == F64) {
    x.v[0] = FLOAT_DIVIDE(vf64, double, x.v[0]);
  } else {
    vec integers = x.v[0];
    goccl_reduce_divide(job, &integers, sizeof integers);
    x.v[0] = integers;
  }
  return x;
}

// Prefetching stops at the job's end: what follows may be a slot that another core is writing.
INLINE size_t ahead(size_t at, size_t end) { return at + PREFETCH_DISTANCE < end ? at + PREFETCH_DISTANCE : at; }

// unrolled runs a direct job whose number of sources, n, is a constant: all of its tree is in registers.
INLINE size_t unrolled(const struct job *job, size_t at, enum type type, enum op op, int n) {
  // Stores may alias anything, so whatever stayed in the job would be read again after each.
  const size_t end = job->bytes & -VECTOR_BYTES, destination_count = job->destination_count;
  const int64_t divisor = job->divisor;
  const uintptr_t *const destinations = job->destinations;
  uintptr_t sources[MAX_UNROLLED];
  UNROLLED for (int i = 0; i < n; i++) sources[i] = job->sources[i].address;

  for (; at < end; at += VECTOR_BYTES) {
    wide x[MAX_UNROLLED];  // x[i] becomes the largest whole subtree that ends at source i
    UNROLLED for (int i = 0; i < n; i++) {
      __builtin_prefetch((const char *)sources[i] + ahead(at, end));
      x[i] = widen(type, load(sources[i] + at, VECTOR_BYTES));
      UNROLLED for (int size = 1; size < MAX_UNROLLED; size *= 2) {
        if ((i + 1) % (2 * size) == 0) x[i] = combine(type, op, x[i - size], x[i]);
      }
    }
    wide all = x[n - 1];
    UNROLLED for (int rest = n & (n - 1); rest > 0; rest &= rest - 1) all = combine(type, op, x[rest - 1], all);
    if (op == SUM && divisor > 1) all = divide(job, type, all, divisor);
    const vec result = narrow(type, all);
    for (size_t i = 0; i < destination_count; i++) store(destinations[i] + at, result, VECTOR_BYTES);
  }
  return at;
}

// read_source returns the accumulators of one vector of elements.
INLINE wide read_source(const struct job *job, size_t at, enum type type, enum op op, struct source source) {
  const ptrdiff_t left = job->bytes - at;
  const int stride = source.partial ? growth(type) : 1;
  __builtin_prefetch((const char *)source.address + ahead(at, job->bytes) * stride);
  if (stride == 1) {
    const wide x = widen(type, load(source.address + at, left));
    return op == SUM && job->scaled && !source.partial ? scale(type, x, job->scale) : x;
  }
  wide x = {0};
  UNROLLED for (int k = 0; k < growth(type); k++) {
    x.v[k] = load(source.address + at * stride + k * VECTOR_BYTES, left * stride - k * VECTOR_BYTES);
    if (type == BF16) x.v[k] = fix_nans_f32(x.v[k]);  // for narrow_bf16
  }
  return from_element_order(type, x);
}

INLINE void write_destinations(const struct job *job, size_t at, int stride, wide x) {
  const ptrdiff_t left = job->bytes - at;
  for (size_t i = 0; i < job->destination_count; i++) {
    const uintptr_t address = job->destinations[i] + at * stride;
    UNROLLED for (int k = 0; k < stride; k++) store(address + k * VECTOR_BYTES, x.v[k], left * stride - k * VECTOR_BYTES);
  }
}

// general runs any job. The fixed order is that of counting in binary: each carry joins two subtrees of equal size,
// and those that remain at the end are joined from the smallest up.
INLINE size_t general(const struct job *shared, size_t at, enum type type, enum op op) {
  const struct job job = *shared;
  const size_t end = TAKES_TAILS ? job.bytes : job.bytes & -VECTOR_BYTES, last = job.source_count - 1;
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
      if (op == SUM && job.divisor > 1) x = divide(shared, type, x, job.divisor);
      write_destinations(&job, at, 1, (wide){{narrow(type, x)}});
    } else {
      write_destinations(&job, at, growth(type), to_element_order(type, x));
    }
  }
  return at;
}

// Training spends its time in sums of these types, so they are unrolled for each number of sources.
#define UNROLL(type, n) \
  case n:               \
    return unrolled(job, at, type, SUM, n)
#define DEFINE_UNROLLED(type)                                                  \
  static TARGET size_t unrolled_##type(const struct job *job, size_t at) { \
    switch (job->source_count) {                                               \
      UNROLL(type, 2); UNROLL(type, 3); UNROLL(type, 4); UNROLL(type, 5);      \
      UNROLL(type, 6); UNROLL(type, 7); UNROLL(type, 8);                       \
    }                                                                          \
    return at;                                                                 \
  }
DEFINE_UNROLLED(F32)
DEFINE_UNROLLED(F16)
DEFINE_UNROLLED(BF16)

INLINE size_t run(const struct job *job, size_t at, enum type type, enum op op) {
  if (op == SUM && job->direct && job->bytes - at >= VECTOR_BYTES) {
    if (type == F32) at = unrolled_F32(job, at);
    if (type == F16) at = unrolled_F16(job, at);
    if (type == BF16) at = unrolled_BF16(job, at);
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
  static TARGET size_t kernel_##type##_##op(const struct job *job, size_t at) { return run(job, at, type, op); }
#define LIST_KERNEL(type, op) [type][op] = kernel_##type##_##op,

EACH_KERNEL(DEFINE_KERNEL)
const struct kernels KERNELS = {NAME, VECTOR_BYTES, {EACH_KERNEL(LIST_KERNEL)}};
