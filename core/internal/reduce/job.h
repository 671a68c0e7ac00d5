// What Go, the dispatcher and the kernels share. types.go documents the contract.
#ifndef GOCCL_REDUCE_JOB_H
#define GOCCL_REDUCE_JOB_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// These mirror Type, Op and Source.
enum type { I8, U8, I32, U32, I64, U64, F16, F32, F64, BF16, E4M3, E5M2, I16, U16, BOOL, C64, C128, TYPES };
enum op { SUM, PRODUCT, MAX, MIN, AVERAGE, AND, OR, XOR, PREMULSUM, OPS };
struct source {
  uintptr_t address;
  bool partial;
};

struct job {
  enum type type;
  bool final;
  bool scaled;      // inputs are multiplied by scale
  bool direct;      // not scaled, and all that it reads and writes are elements of its type
  size_t bytes;     // of one input
  int64_t divisor;  // of a final result; 1 unless averaging
  uint64_t scale;
  const struct source* sources;
  size_t source_count;
  const uintptr_t* destinations;
  size_t destination_count;
};

// A kernel starts `at` bytes into each input, and returns where it stopped. It may leave less than one of its vectors
// for a narrower kernel; the baseline leaves nothing.
typedef size_t (*kernel)(const struct job* job, size_t at);

// Where the lines that a copy writes are, or should go.
enum { TO_ANYWHERE, TO_CACHED, TO_MEMORY };

struct kernels {
  const char* name;
  size_t vector_bytes;
  void (*copy)(uintptr_t to, uintptr_t from, size_t bytes, uint8_t destination);
  kernel table[TYPES][OPS];
};

#pragma GCC visibility push(hidden)

extern const struct kernels goccl_reduce_baseline, goccl_reduce_avx2, goccl_reduce_avx512;

// Instruction sets are numbered from 0, the baseline, to the widest that this CPU has.
uint8_t goccl_reduce_widest(void);
const char* goccl_reduce_name(uint8_t set);

void goccl_reduce(uint8_t set, uint8_t type, uint8_t op, bool final, size_t bytes, int64_t ranks, uint64_t scale,
                  const struct source* sources, size_t source_count, const uintptr_t* destinations,
                  size_t destination_count);

// The same, for a caller that can pass only one argument.
struct request {
  uint8_t set, type, op;
  bool final;
  size_t bytes;
  int64_t ranks;
  uint64_t scale;
  const struct source* sources;
  size_t source_count;
  const uintptr_t* destinations;
  size_t destination_count;
};
void goccl_reduce_request(const struct request* request);

void goccl_reduce_copy(uint8_t set, uintptr_t to, uintptr_t from, size_t bytes, uint8_t destination);

size_t goccl_reduce_bypass_bytes(void);

// Divides integers of the job's type by its divisor, toward zero.
void goccl_reduce_divide(const struct job* job, void* values, size_t bytes);

#pragma GCC visibility pop

#endif
