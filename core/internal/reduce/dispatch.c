// Takes a job from Go to its kernels.
#include <string.h>
#ifdef __x86_64__
#include <cpuid.h>
#endif

#include "job.h"
#include "mode.h"

static const struct kernels* const sets[] = {
    &goccl_reduce_baseline,
#ifdef __x86_64__
    &goccl_reduce_avx2,
    &goccl_reduce_avx512,
#endif
};

#ifdef __x86_64__
// From Zen 5 on, the string instruction beats vectors between cores, at any alignment: it does not fetch the lines that
// it overwrites. Earlier ones are very slow at some alignments.
static bool moves_strings;
enum { ZEN_5 = 0x1a, LONG_STRING = 16 << 10 };

static unsigned family(void) {
  unsigned signature = 0, unused;
  __get_cpuid(1, &signature, &unused, &unused, &unused);
  return (signature >> 8 & 0xf) + (signature >> 20 & 0xff);
}

__attribute__((constructor)) static void choose_copy(void) {
  __builtin_cpu_init();
  moves_strings = __builtin_cpu_is("amd") && family() >= ZEN_5;
}
#endif

uint8_t goccl_reduce_widest(void) {
#ifdef __x86_64__
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("f16c")) {
    return __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") ? 2 : 1;
  }
#endif
  return 0;
}

size_t goccl_reduce_bypass_bytes(void) {
#ifdef __x86_64__
  if (moves_strings) return 16 << 20;
#endif
  return 8 << 20;
}

const char* goccl_reduce_name(uint8_t set) { return sets[set]->name; }

void goccl_reduce_copy(uint8_t set, uintptr_t to, uintptr_t from, size_t bytes, uint8_t destination) {
#ifdef __x86_64__
  if (moves_strings && sets[set] == &goccl_reduce_avx512 && destination != TO_MEMORY && bytes >= LONG_STRING) {
    __asm__ volatile("rep movsb" : "+D"(to), "+S"(from), "+c"(bytes) : : "memory");
    return;
  }
#endif
  sets[set]->copy(to, from, bytes, destination);
}

// Many pairs of type and operator do the same to the bits, and share a kernel.
static enum op kernel_op(enum type type, enum op op) {
  if (type == BOOL && (op == SUM || op == MAX)) return OR;
  if (type == BOOL && (op == PRODUCT || op == MIN)) return AND;
  return op == AVERAGE || op == PREMULSUM ? SUM : op;
}

static enum type kernel_type(enum type type, enum op op) {
  if (type == C64) return F32;
  if (type == C128) return F64;
  if (type == BOOL || op == MAX || op == MIN) return type;
  if (op == AND || op == OR || op == XOR) return U8;
  return type == I8 ? U8 : type == I16 ? U16 : type == I32 ? U32 : type == I64 ? U64 : type;
}

// has_plain_partials reports whether a type's accumulators are elements of that type.
static bool has_plain_partials(enum type type) { return type != F16 && type != BF16 && type != E4M3 && type != E5M2; }

static bool any_partial(const struct source* sources, size_t count) {
  bool found = false;
  for (size_t i = 0; i < count; i++) found |= sources[i].partial;
  return found;
}

void goccl_reduce(uint8_t set, uint8_t type, uint8_t op, bool final, size_t bytes, int64_t ranks, uint64_t scale,
                  const struct source* sources, size_t source_count, const uintptr_t* destinations,
                  size_t destination_count) {
  struct job job = {
      .type = type,
      .final = final,
      .scaled = op == PREMULSUM,
      .direct = op != PREMULSUM && (has_plain_partials(type) || (final && !any_partial(sources, source_count))),
      .bytes = bytes,
      .divisor = final && op == AVERAGE && ranks > 1 ? ranks : 1,
      .scale = scale,
      .sources = sources,
      .source_count = source_count,
      .destinations = destinations,
      .destination_count = destination_count,
  };
  const enum type row = kernel_type(type, op);
  const enum op column = kernel_op(type, op);

  const fp_mode theirs = get_mode(), ours = default_mode(theirs);
  if (theirs != ours) set_mode(ours);
  // Each narrower set takes what the last one left.
  size_t at = 0;
  for (; set > 0; set--) {
    if (bytes - at >= sets[set]->vector_bytes) at = sets[set]->table[row][column](&job, at);
  }
  if (at < bytes) goccl_reduce_baseline.table[row][column](&job, at);
  if (theirs != ours) set_mode(theirs);
}

__attribute__((flatten)) void goccl_reduce_request(const struct request* r) {
  goccl_reduce(r->set, r->type, r->op, r->final, r->bytes, r->ranks, r->scale, r->sources, r->source_count,
               r->destinations, r->destination_count);
}

#define DIVIDE(name, element, wide)                          \
  case name:                                                 \
    for (size_t at = 0; at < bytes; at += sizeof(element)) { \
      element value;                                         \
      memcpy(&value, (char*)values + at, sizeof value);      \
      value = (element)((wide)value / (wide)divisor);        \
      memcpy((char*)values + at, &value, sizeof value);      \
    }                                                        \
    break

// A floating-point quotient, which vectorises, truncates to the right integer when the dividend is well within the
// significand: its distance from the next integer is then more than the rounding error.
void goccl_reduce_divide(const struct job* job, void* values, size_t bytes) {
  const int64_t divisor = job->divisor;
  switch (job->type) {
    DIVIDE(I8, int8_t, float);
    DIVIDE(U8, uint8_t, float);
    DIVIDE(I16, int16_t, float);
    DIVIDE(U16, uint16_t, float);
    DIVIDE(I32, int32_t, double);
    DIVIDE(U32, uint32_t, double);
    DIVIDE(I64, int64_t, int64_t);
    DIVIDE(U64, uint64_t, uint64_t);
    default:
      break;
  }
}
