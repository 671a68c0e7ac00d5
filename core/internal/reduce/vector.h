// Vectors of VECTOR_BYTES, and what the kernels need beyond C's operators on them. Part of the template in kernels.h.
#include <string.h>

#include "job.h"

#if defined(__FAST_MATH__) || __FINITE_MATH_ONLY__
#error "fast-math would change goccl's results"
#endif
#ifdef __clang__
#pragma STDC FP_CONTRACT OFF
#endif

// Types and operators are passed as arguments, and become constants once everything is inlined into a kernel.
#define INLINE static inline __attribute__((always_inline)) TARGET
#define UNROLLED _Pragma("GCC unroll 8")

#define VECTOR(element) __attribute__((vector_size(VECTOR_BYTES))) element
typedef VECTOR(int8_t) vi8;
typedef VECTOR(uint8_t) vu8;
typedef VECTOR(int16_t) vi16;
typedef VECTOR(uint16_t) vu16;
typedef VECTOR(int32_t) vi32;
typedef VECTOR(uint32_t) vu32;
typedef VECTOR(int64_t) vi64;
typedef VECTOR(uint64_t) vu64;
typedef VECTOR(float) vf32;
typedef VECTOR(double) vf64;
typedef vu32 vec;  // the bits of any of them

// SELECT takes lanes of yes where a comparison holds.
#define SELECT(lanes, comparison, yes, no) ((lanes)(no) ^ (((lanes)(no) ^ (lanes)(yes)) & (lanes)(comparison)))
#define SPLAT(lanes, value) ((lanes){0} + (value))

// Shuffles of 32-bit lanes. INDICES lists f(0, k), f(1, k) and so on, one for each lane.
#define LANES (VECTOR_BYTES / 4)
#define FOUR(f, i, k) f(i, k), f(i + 1, k), f(i + 2, k), f(i + 3, k)
#if LANES == 4
#define INDICES(f, k) FOUR(f, 0, k)
#elif LANES == 8
#define INDICES(f, k) FOUR(f, 0, k), FOUR(f, 4, k)
#else
#define INDICES(f, k) FOUR(f, 0, k), FOUR(f, 4, k), FOUR(f, 8, k), FOUR(f, 12, k)
#endif
#ifdef __clang__
#define SHUFFLE(a, b, f, k) __builtin_shufflevector(a, b, INDICES(f, k))
#else
#define SHUFFLE(a, b, f, k) __builtin_shuffle(a, b, (vec){INDICES(f, k)})
#endif
#define UNZIP(i, k) (2 * (i) + (k))
#define ZIP(i, k) (((i) + (k) * LANES) / 2 + (i) % 2 * LANES)

// unzip leaves the even lanes of a and b in a, and the odd ones in b.
INLINE void unzip(vec* a, vec* b) {
  const vec even = SHUFFLE(*a, *b, UNZIP, 0), odd = SHUFFLE(*a, *b, UNZIP, 1);
  *a = even, *b = odd;
}

// zip undoes unzip.
INLINE void zip(vec* a, vec* b) {
  const vec low = SHUFFLE(*a, *b, ZIP, 0), high = SHUFFLE(*a, *b, ZIP, 1);
  *a = low, *b = high;
}

// Only the baseline meets less than a vector. It moves such a tail through two words, in pieces of 8, 4, 2 and 1 bytes.
#define TAKES_TAILS (VECTOR_BYTES == 16)

static inline uint64_t read_word(const char* from, size_t bytes) {
  uint64_t word = 0;
  if (bytes >= 8) return memcpy(&word, from, 8), word;
  UNROLLED for (size_t size = 4; size > 0; size /= 2) {
    const size_t at = bytes & -(2 * size);
    uint64_t piece = 0;
    if (bytes & size) memcpy(&piece, from + at, size);
    word |= piece << 8 * at;
  }
  return word;
}

static inline void write_word(char* to, uint64_t word, size_t bytes) {
  if (bytes >= 8) {
    memcpy(to, &word, 8);
    return;
  }
  UNROLLED for (size_t size = 4; size > 0; size /= 2) {
    const size_t at = bytes & -(2 * size);
    const uint64_t piece = word >> 8 * at;
    if (bytes & size) memcpy(to + at, &piece, size);
  }
}

static __attribute__((noinline)) TARGET vec load_tail(const char* from, ptrdiff_t bytes) {
  return (vec)(vu64){bytes > 0 ? read_word(from, bytes) : 0, bytes > 8 ? read_word(from + 8, bytes - 8) : 0};
}

static __attribute__((noinline)) TARGET void store_tail(char* to, vec value, ptrdiff_t bytes) {
  if (bytes > 0) write_word(to, ((vu64)value)[0], bytes);
  if (bytes > 8) write_word(to + 8, ((vu64)value)[1], bytes - 8);
}

// load and store touch at most `bytes`, which may be negative, at any alignment.
INLINE vec load(uintptr_t address, ptrdiff_t bytes) {
  if (TAKES_TAILS && bytes == 8) return (vec)(vu64){read_word((const char*)address, 8)};
  if (TAKES_TAILS && bytes < VECTOR_BYTES) return load_tail((const char*)address, bytes);
  vec value;
  memcpy(&value, (const char*)address, sizeof value);
  return value;
}

INLINE void store(uintptr_t address, vec value, ptrdiff_t bytes) {
  if (TAKES_TAILS && bytes == 8) {
    write_word((char*)address, ((vu64)value)[0], 8);
  } else if (TAKES_TAILS && bytes < VECTOR_BYTES) {
    store_tail((char*)address, value, bytes);
  } else {
    memcpy((char*)address, &value, sizeof value);
  }
}
