// The thread's floating-point mode. Kernels need IEEE 754's default: round to nearest even, keep subnormals, no traps.
#ifndef GOCCL_REDUCE_MODE_H
#define GOCCL_REDUCE_MODE_H

#include <stdint.h>

#if defined(__x86_64__)

typedef uint32_t fp_mode;  // MXCSR

static inline fp_mode get_mode(void) { return __builtin_ia32_stmxcsr(); }
static inline void set_mode(fp_mode mode) { __builtin_ia32_ldmxcsr(mode); }
// The low six bits only record exceptions.
static inline fp_mode default_mode(fp_mode current) { return 0x1f80 | (current & 0x3f); }

#elif defined(__aarch64__)

typedef uint64_t fp_mode;  // FPCR

static inline fp_mode get_mode(void) {
  fp_mode mode;
  __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
static inline void set_mode(fp_mode mode) { __asm__ volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
static inline fp_mode default_mode(fp_mode current) {
  (void)current;
  return 0;
}

#else
#error "goccl runs on x86-64 and arm64"
#endif

#endif
