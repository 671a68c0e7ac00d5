/* goccl-bench-worker: one rank of `goccl bench`. It is plain C, so that a library is called as a user's program calls
 * it, and it loads every library at run time, so that building it needs no headers of theirs. */
#ifndef GOCCL_BENCH_WORKER_H_
#define GOCCL_BENCH_WORKER_H_

#include <stdbool.h>
#include <stddef.h>

typedef enum {
  kAllReduce,
  kBroadcast,
  kReduce,
  kAllGather,
  kReduceScatter,
  kAllToAll,
  kGather,
  kScatter,
  kSendRecv
} Operation;

enum { kRoot = 0, kFloat32 = 7, kTypes = 12 };

/* Reductions are sums, and the root is kRoot. */
typedef struct {
  Operation operation;
  int type;     /* NCCL's code. */
  size_t count; /* Elements in one block. */
  size_t bytes; /* Bytes in one block. */
  char* send;
  char* recv;
  bool in_place;
  void* stream;
} Call;

/* A collective library. A function that fails calls fail(). */
typedef struct {
  const char* (*load)(const char* path);              /* Returns its name and version. */
  int (*join)(int rank, int size, const char* token); /* Returns the rank, which MPI chooses itself. */
  void (*call)(const Call* call);
  void (*leave)(void);
} Library;

extern const Library nccl_library, mpich_library, openmpi_library;

/* The token that nccl_library's ranks join with. */
const char* nccl_new_token(void);

/* The shared host memory of a goccl that nccl_library has loaded. */
char* nccl_allocate(size_t bytes);
void nccl_release(char* data);

/* A kind of memory. write and read are complete on return; copy and work are ordered on the stream. */
typedef struct {
  char* (*allocate)(size_t bytes);
  void (*release)(char* data);
  void (*write)(char* to, const char* from_host, size_t bytes);
  void (*read)(char* to_host, const char* from, size_t bytes);
  void (*copy)(char* to, const char* from, size_t bytes);
  void (*work)(void); /* What the rank does between calls. */
  void (*finish)(void);
  void* stream;
} Memory;

/* Takes GPU number rank modulo their count, and stores that count and the GPU's name. */
Memory cuda_memory(int rank, int* gpus, char* name, int name_size);

/* Sends the error to the coordinator and exits. */
_Noreturn void fail(const char* format, ...) __attribute__((format(printf, 1, 2)));

void* open_library(const char* path, int flags);
void* need_symbol(void* library, const char* name);

void to_hex(char* text, const char* data, size_t bytes);
void from_hex(char* data, const char* text, size_t bytes);

#endif
