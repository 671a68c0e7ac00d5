/* Times float32 all-reduces, out of place and back to back, between threads of one process. Rank r takes GPU r modulo
 * their number. Candidates take turns; the median of the rounds is shown, and every result is checked.
 *
 *   threads [-q] RANKS BYTES[,BYTES...] NAME=LIBRARY[,SETTING=VALUE...]...
 *
 * With -q the calls queue up behind a wait before the clock starts, which leaves out the time that hosts take to launch
 * them.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { kMax = 16, kRounds = 5, kFloat32 = 7, kSum = 0, kPeriod = 1009 };

typedef struct {
  char bytes[128];
} UniqueId;

typedef struct {
  char *name, *settings;
  void *library, *comms[kMax];
  UniqueId id;
  int (*all_reduce)(const void* send, void* recv, size_t count, int type, int op, void* comm, void* stream);
  double times[kRounds];
} Candidate;

static Candidate candidates[kMax];
static int ranks, candidate_count, size_count;
static size_t sizes[kMax], largest;
static void* driver;
static int queued;
static pthread_barrier_t barrier;

static void need(int ok, const char* what) {
  if (ok) return;
  fprintf(stderr, "threads: %s\n", what);
  _exit(1);
}

static void* find(void* library, const char* name) {
  void* symbol = dlsym(library, name);
  need(symbol != NULL, name);
  return symbol;
}

/* For functions that take up to four integers or pointers. */
#define CALL(library, name, ...) call(library, name, (uintptr_t[4]){__VA_ARGS__})
#define AT(pointer) ((uintptr_t)(pointer))

static void call(void* library, const char* name, const uintptr_t* a) {
  int (*function)(uintptr_t, uintptr_t, uintptr_t, uintptr_t) = find(library, name);
  need(function(a[0], a[1], a[2], a[3]) == 0, name);
}

static void sync_ranks(void) { pthread_barrier_wait(&barrier); }

static double microseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1e6 + now.tv_nsec / 1e3;
}

static void apply(const char* settings, int set) {
  char *copy = strdup(settings ? settings : ""), *rest = copy;
  for (char* value = strsep(&rest, ","); value && *value; value = strsep(&rest, ",")) {
    const char* name = strsep(&value, "=");
    need(value != NULL, "a setting has no value");
    if (set) {
      setenv(name, value, 1);
    } else {
      unsetenv(name);
    }
  }
  free(copy);
}

static int by_value(const void* a, const void* b) { return (*(double*)a > *(double*)b) - (*(double*)a < *(double*)b); }

static void show(double* times) {
  qsort(times, kRounds, sizeof *times, by_value);
  printf(" %12.1f", times[kRounds / 2]);
}

typedef struct {
  int rank;
  uintptr_t stream, send, recv;
  float* host;
  volatile uint32_t* start_flag; /* pinned */
} Rank;

/* With no candidate, it times rank 0's copies of the same bytes. */
static double burst(const Rank* r, const Candidate* c, size_t bytes, int calls) {
  int held = queued && calls > 3; /* A first call may wait for the stream. */
  if (held) CALL(driver, "cuStreamWaitValue32_v2", r->stream, AT(r->start_flag), *r->start_flag + 1);
  sync_ranks();
  double start = microseconds();
  for (int i = 0; i < calls; i++) {
    if (c) {
      need(!c->all_reduce((void*)r->send, (void*)r->recv, bytes / 4, kFloat32, kSum, c->comms[r->rank],
                          (void*)r->stream),
           c->name);
    } else if (r->rank == 0) {
      CALL(driver, "cuMemcpyDtoDAsync_v2", r->recv, r->send, bytes, r->stream);
    }
  }
  if (held) {
    sync_ranks();
    start = microseconds();
    ++*r->start_flag;
  }
  CALL(driver, "cuStreamSynchronize", r->stream);
  sync_ranks();
  return (microseconds() - start) / calls;
}

static void check(const Rank* r, const Candidate* c, size_t bytes) {
  CALL(driver, "cuMemsetD8Async", r->recv, 0xff, bytes, r->stream);
  burst(r, c, bytes, 3);
  CALL(driver, "cuMemcpyDtoH_v2", AT(r->host), r->recv, bytes);
  for (size_t i = 0; i < bytes / 4; i++) need(r->host[i] == i % kPeriod * (ranks * (ranks + 1) / 2), "a wrong result");
}

static void join(const Rank* r, Candidate* c) {
  if (r->rank == 0) {
    apply(c->settings, 1);
    CALL(c->library, "ncclGetUniqueId", AT(&c->id));
  }
  sync_ranks();
  int (*init)(void** comm, int size, UniqueId id, int rank) = find(c->library, "ncclCommInitRank");
  need(init(&c->comms[r->rank], ranks, c->id, r->rank) == 0, "ncclCommInitRank");
  for (int i = 0; i < size_count; i++) burst(r, c, sizes[i], 1); /* Some settings are read at first use. */
  if (r->rank == 0) apply(c->settings, 0);
}

static void* run(void* rank) {
  Rank r = {.rank = (int)AT(rank), .host = malloc(largest)};
  uintptr_t context = 0;
  int gpus = 0;
  need(r.host != NULL, "out of memory");
  CALL(driver, "cuDeviceGetCount", AT(&gpus));
  CALL(driver, "cuDevicePrimaryCtxRetain", AT(&context), r.rank % gpus);
  CALL(driver, "cuCtxSetCurrent", context);
  CALL(driver, "cuStreamCreate", AT(&r.stream), 1);
  CALL(driver, "cuMemAllocHost_v2", AT(&r.start_flag), sizeof *r.start_flag);
  *r.start_flag = 0;
  CALL(driver, "cuMemAlloc_v2", AT(&r.send), largest);
  CALL(driver, "cuMemAlloc_v2", AT(&r.recv), largest);
  for (size_t i = 0; i < largest / 4; i++) r.host[i] = i % kPeriod * (r.rank + 1);
  CALL(driver, "cuMemcpyHtoD_v2", r.send, AT(r.host), largest);
  CALL(driver, "cuCtxSynchronize", 0);
  for (int i = 0; i < candidate_count; i++) join(&r, &candidates[i]);
  for (int s = 0; s < size_count; s++) {
    int calls = sizes[s] > 4 << 20 ? 20 : queued ? 100 : 500;
    double copies[kRounds];
    for (int i = 0; i < candidate_count; i++) check(&r, &candidates[i], sizes[s]);
    for (int round = 0; round < kRounds; round++) {
      copies[round] = burst(&r, NULL, sizes[s], calls);
      for (int i = 0; i < candidate_count; i++) {
        double time = burst(&r, &candidates[i], sizes[s], calls);
        if (r.rank == 0) candidates[i].times[round] = time;
      }
    }
    if (r.rank != 0) continue;
    printf("%12zu", sizes[s]);
    show(copies);
    for (int i = 0; i < candidate_count; i++) show(candidates[i].times);
    puts("");
  }
  sync_ranks();
  return NULL;
}

int main(int argc, char** argv) {
  queued = argc > 1 && strcmp(argv[1], "-q") == 0;
  argc -= queued;
  argv += queued;
  ranks = argc > 1 ? atoi(argv[1]) : 0;
  need(argc > 3 && argc - 3 <= kMax && ranks > 0 && ranks <= kMax,
       "usage: threads [-q] RANKS BYTES[,BYTES...] NAME=LIBRARY[,SETTING=VALUE...]..., with up to 16 of each");
  for (; size_count < kMax && argv[2]; size_count++) {
    char* text = strsep(&argv[2], ",");
    size_t bytes = strtoull(text, &text, 10) / 4 * 4;
    sizes[size_count] = bytes;
    need(bytes > 0 && *text == 0, "a size must be a number of bytes, from 4");
    largest = bytes > largest ? bytes : largest;
  }
  setlinebuf(stdout);
  driver = dlopen("libcuda.so.1", RTLD_LAZY);
  need(driver != NULL, "there is no NVIDIA driver");
  CALL(driver, "cuInit", 0);
  char gpu[256];
  CALL(driver, "cuDeviceGetName", AT(gpu), sizeof gpu, 0);
  printf("%d ranks, %s, microseconds%s\n%12s %12s", ranks, gpu, queued ? " on the GPU" : "", "bytes", "one copy");
  for (; candidate_count < argc - 3; candidate_count++) {
    Candidate* c = &candidates[candidate_count];
    c->settings = argv[3 + candidate_count];
    c->name = strsep(&c->settings, "=");
    const char* path = strsep(&c->settings, ",");
    c->library = path ? dlopen(path, RTLD_LAZY) : NULL;
    need(c->library != NULL, "a candidate's library cannot be loaded");
    c->all_reduce = find(c->library, "ncclAllReduce");
    printf(" %12s", c->name);
  }
  puts("");
  pthread_t threads[kMax];
  pthread_barrier_init(&barrier, NULL, ranks);
  for (int rank = 0; rank < ranks; rank++) pthread_create(&threads[rank], NULL, run, (void*)AT(rank));
  for (int rank = 0; rank < ranks; rank++) pthread_join(threads[rank], NULL);
  _exit(0); /* Freeing memory waits for the whole GPU, so ranks that share one cannot leave one by one. */
}
