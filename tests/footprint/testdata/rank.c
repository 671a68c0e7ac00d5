/* One rank for the footprint test: rank LIBRARY BYTES RANK RANKS. It prints a line after each stage, and starts the
 * next when it reads one. */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

typedef struct {
  unsigned char bytes[128];
} Id;

enum { kInt32 = 2, kSum = 0 };

static void* library;

static void require(int condition, const char* what) {
  if (condition) return;
  fprintf(stderr, "failed: %s\n", what);
  exit(1);
}

#define NCCL(name, parameters, ...) require(((int(*) parameters)dlsym(library, #name))(__VA_ARGS__) == 0, #name)

static const char* next_stage(void) {
  static char line[512];
  require(fflush(stdout) == 0 && fgets(line, sizeof line, stdin), "reading the next stage");
  return line;
}

static double cpu_seconds(void) {
  struct timespec t;
  clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &t);
  return t.tv_sec + t.tv_nsec / 1e9;
}

static void all_reduce(int* data, size_t count, void* comm) {
  NCCL(ncclAllReduce, (void*, void*, size_t, int, int, void*, void*), data, data, count, kInt32, kSum, comm, NULL);
}

/* Uses every link in both directions, with collectives and with sends. */
static void communicate(int* data, size_t count, int rank, int size, void* comm) {
  size_t block = count / size, half = block / 2;
  int total = size * (size + 1) / 2;
  all_reduce(data, count, comm);
  require(data[0] == total && data[count - 1] == total, "the sum");
  int* own = data + rank * block;
  NCCL(ncclReduceScatter, (void*, void*, size_t, int, int, void*, void*), data, own, block, kInt32, kSum, comm, NULL);
  NCCL(ncclAllGather, (void*, void*, size_t, int, void*, void*), own, data, block, kInt32, comm, NULL);
  require(data[0] == total * size && data[block * size - 1] == total * size, "the gathered sums");
  NCCL(ncclGroupStart, (void));
  for (int peer = 0; peer < size; peer++) {
    int* pair = data + peer * block;
    pair[0] = rank;
    NCCL(ncclSend, (void*, size_t, int, int, void*, void*), pair, half, kInt32, peer, comm, NULL);
    NCCL(ncclRecv, (void*, size_t, int, int, void*, void*), pair + half, half, kInt32, peer, comm, NULL);
  }
  NCCL(ncclGroupEnd, (void));
  for (int peer = 0; peer < size; peer++) require(data[peer * block + half] == peer, "the exchange");
}

int main(int argc, char** argv) {
  require(argc == 5, "four arguments");
  int rank = atoi(argv[3]), size = atoi(argv[4]);
  size_t count = strtoull(argv[2], NULL, 10) / sizeof(int);
  int* data = malloc(count * sizeof(int));
  require(data != NULL, "malloc");
  for (size_t i = 0; i < count; i++) data[i] = rank + 1;
  puts("allocated");

  next_stage();
  library = dlopen(argv[1], RTLD_NOW);
  require(library != NULL, "dlopen");
  Id id = {{0}};
  if (rank == 0) NCCL(ncclGetUniqueId, (Id*), &id);
  for (size_t i = 0; i < sizeof id; i++) printf("%02x", id.bytes[i]);
  puts("");

  const char* text = next_stage();
  for (size_t i = 0; i < sizeof id; i++) require(sscanf(text + 2 * i, "%2hhx", &id.bytes[i]) == 1, "the id");
  void* comm;
  NCCL(ncclCommInitRank, (void**, int, Id, int), &comm, size, id, rank);
  communicate(data, count, rank, size, comm);
  puts("communicated");

  next_stage();
  double start = cpu_seconds();
  all_reduce(data, 1, comm);
  printf("%f\n", cpu_seconds() - start);

  next_stage();
  NCCL(ncclCommDestroy, (void*), comm);
  puts("destroyed");
  return 0;
}
