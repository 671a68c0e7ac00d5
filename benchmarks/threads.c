/* Times float32 all-reduces, out of place and back to back, between threads of one process. Rank r takes GPU r modulo
 * their number. Candidates take turns; the median of the rounds is shown, and every result is checked.
 *
 *   threads [-a] [-p] [-q] RANKS BYTES[,BYTES...] NAME=LIBRARY[,SETTING=VALUE...]...
 *
 * -a times an all-to-all instead: one group of a send to and a receive from every rank, itself included. BYTES is then
 *    what each pair exchanges in each direction.
 * -p also times copies of BYTES over PCIe: to pinned host memory, from it, and both ways at once. "PCIe limit" is the
 *    last times the ranks on one GPU. An all-reduce through the host moves at least that much, since each rank's input
 *    must leave the GPU and its result must come back.
 * -q queues the calls up behind a wait before the clock starts, which leaves out the time that hosts take to launch
 *    them.
 *
 * A candidate's settings hold while it makes its communicators and its first calls. goccl reads them for each
 * communicator, but NCCL reads many only once in a process. So to compare settings of NCCL, run this once for each.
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

/* A slow candidate gets fewer calls in a burst, so that a burst takes about this long. */
enum { kBurstMicroseconds = 40000, kFewestCalls = 3 };

typedef enum { kOnGpu, kToHost, kFromHost, kBothWays, kCopyKinds } Copy;

static const char* const copy_names[kCopyKinds] = {"one copy", "to host", "from host", "both ways"};

typedef struct {
  char bytes[128];
} UniqueId;

typedef struct {
  const char *name, *settings;
  void *library, *comms[kMax]; /* With no library, the candidate is a plain copy that rank 0 makes. */
  Copy copy;
  UniqueId id;
  int (*all_reduce)(const void* send, void* recv, size_t count, int type, int op, void* comm, void* stream);
  int (*send)(const void* buffer, size_t count, int type, int peer, void* comm, void* stream);
  int (*recv)(void* buffer, size_t count, int type, int peer, void* comm, void* stream);
  int (*group_start)(void), (*group_end)(void);
  int calls; /* in a burst of the current size */
  double times[kRounds];
} Candidate;

static Candidate candidates[kCopyKinds + kMax];
static int ranks, gpus, candidate_count, size_count;
static size_t sizes[kMax], largest;
static void* driver;
static int all_to_all, pcie, queued;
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

static double median(double* times) {
  qsort(times, kRounds, sizeof *times, by_value);
  return times[kRounds / 2];
}

typedef struct {
  int rank;
  uintptr_t stream, send, recv;
  float* host;
  volatile uint32_t* start_flag;                  /* pinned */
  uintptr_t second_stream, pinned_in, pinned_out; /* for rank 0's copies over PCIe */
} Rank;

/* A rank's buffers have blocks of the largest size: one for each peer in an all-to-all, and otherwise just one. */
static int block_count(void) { return all_to_all ? ranks : 1; }

static float input(int rank, int block, size_t i) {
  return all_to_all ? i % kPeriod + kPeriod * (rank * kMax + block) : i % kPeriod * (rank + 1);
}

static float expected(int rank, int block, size_t i) {
  return all_to_all ? input(block, rank, i) : i % kPeriod * (ranks * (ranks + 1) / 2);
}

static void enqueue_copy(const Rank* r, Copy copy, size_t bytes) {
  if (copy == kOnGpu) CALL(driver, "cuMemcpyDtoDAsync_v2", r->recv, r->send, bytes, r->stream);
  if (copy == kToHost || copy == kBothWays) {
    CALL(driver, "cuMemcpyDtoHAsync_v2", r->pinned_out, r->send, bytes, r->stream);
  }
  if (copy == kFromHost || copy == kBothWays) {
    CALL(driver, "cuMemcpyHtoDAsync_v2", r->recv, r->pinned_in, bytes,
         copy == kBothWays ? r->second_stream : r->stream);
  }
}

static void enqueue_call(const Rank* r, const Candidate* c, size_t bytes) {
  void *comm = c->comms[r->rank], *stream = (void*)r->stream;
  if (!all_to_all) {
    need(!c->all_reduce((void*)r->send, (void*)r->recv, bytes / 4, kFloat32, kSum, comm, stream), c->name);
    return;
  }
  need(!c->group_start(), c->name);
  for (int peer = 0; peer < ranks; peer++) {
    need(!c->send((void*)(r->send + peer * largest), bytes / 4, kFloat32, peer, comm, stream), c->name);
    need(!c->recv((void*)(r->recv + peer * largest), bytes / 4, kFloat32, peer, comm, stream), c->name);
  }
  need(!c->group_end(), c->name);
}

/* Returns the time of one call. If `held`, the clock starts once all the calls are enqueued. */
static double burst(const Rank* r, const Candidate* c, size_t bytes, int calls, int held) {
  int two_streams = r->rank == 0 && c->copy == kBothWays;
  if (held) CALL(driver, "cuStreamWaitValue32_v2", r->stream, AT(r->start_flag), *r->start_flag + 1);
  if (held && two_streams) {
    CALL(driver, "cuStreamWaitValue32_v2", r->second_stream, AT(r->start_flag), *r->start_flag + 1);
  }
  sync_ranks();
  double start = microseconds();
  for (int i = 0; i < calls; i++) {
    if (c->library) {
      enqueue_call(r, c, bytes);
    } else if (r->rank == 0) {
      enqueue_copy(r, c->copy, bytes);
    }
  }
  if (held) {
    sync_ranks();
    start = microseconds();
    ++*r->start_flag;
  }
  CALL(driver, "cuStreamSynchronize", r->stream);
  if (two_streams) CALL(driver, "cuStreamSynchronize", r->second_stream);
  sync_ranks();
  return (microseconds() - start) / calls;
}

static void check(const Rank* r, const Candidate* c, size_t bytes) {
  for (int block = 0; block < block_count(); block++) {
    CALL(driver, "cuMemsetD8Async", r->recv + block * largest, 0xff, bytes, r->stream);
  }
  burst(r, c, bytes, kFewestCalls, 0);
  for (int block = 0; block < block_count(); block++) {
    CALL(driver, "cuMemcpyDtoH_v2", AT(r->host), r->recv + block * largest, bytes);
    for (size_t i = 0; i < bytes / 4; i++) {
      if (r->host[i] == expected(r->rank, block, i)) continue;
      fprintf(stderr, "%s, %zu bytes: rank %d has %g at element %zu of block %d, not %g\n", c->name, bytes, r->rank,
              r->host[i], i, block, expected(r->rank, block, i));
      need(0, "a wrong result");
    }
  }
}

/* Rank 0 chooses for all, because every rank must make the same number of calls. */
static void choose_calls(const Rank* r, Candidate* c, size_t bytes) {
  int most = bytes > 4 << 20 ? 20 : queued ? 100 : 500;
  double fitting = kBurstMicroseconds / burst(r, c, bytes, kFewestCalls, 0);
  if (r->rank == 0) c->calls = fitting > most ? most : fitting < kFewestCalls ? kFewestCalls : (int)fitting;
  sync_ranks();
}

static void join(const Rank* r, Candidate* c) {
  if (r->rank == 0) {
    apply(c->settings, 1);
    CALL(c->library, "ncclGetUniqueId", AT(&c->id));
  }
  sync_ranks();
  int (*init)(void** comm, int size, UniqueId id, int rank) = find(c->library, "ncclCommInitRank");
  need(init(&c->comms[r->rank], ranks, c->id, r->rank) == 0, "ncclCommInitRank");
  for (int i = 0; i < size_count; i++) burst(r, c, sizes[i], 1, 0); /* Some settings are read at first use. */
  if (r->rank == 0) apply(c->settings, 0);
}

static void prepare(Rank* r) {
  uintptr_t context = 0;
  r->host = malloc(largest);
  need(r->host != NULL, "out of memory");
  CALL(driver, "cuDevicePrimaryCtxRetain", AT(&context), r->rank % gpus);
  CALL(driver, "cuCtxSetCurrent", context);
  CALL(driver, "cuStreamCreate", AT(&r->stream), 1);
  CALL(driver, "cuMemAllocHost_v2", AT(&r->start_flag), sizeof *r->start_flag);
  *r->start_flag = 0;
  CALL(driver, "cuMemAlloc_v2", AT(&r->send), block_count() * largest);
  CALL(driver, "cuMemAlloc_v2", AT(&r->recv), block_count() * largest);
  for (int block = 0; block < block_count(); block++) {
    for (size_t i = 0; i < largest / 4; i++) r->host[i] = input(r->rank, block, i);
    CALL(driver, "cuMemcpyHtoD_v2", r->send + block * largest, AT(r->host), largest);
  }
  if (pcie && r->rank == 0) {
    CALL(driver, "cuStreamCreate", AT(&r->second_stream), 1);
    CALL(driver, "cuMemAllocHost_v2", AT(&r->pinned_in), largest);
    CALL(driver, "cuMemAllocHost_v2", AT(&r->pinned_out), largest);
  }
  CALL(driver, "cuCtxSynchronize", 0);
}

static void show_row(size_t bytes) {
  int ranks_on_one_gpu = (ranks + gpus - 1) / gpus;
  printf("%12zu", bytes);
  for (Candidate* c = candidates; c < candidates + candidate_count; c++) {
    printf(" %12.1f", median(c->times));
    if (c->copy == kBothWays) printf(" %12.1f", ranks_on_one_gpu * median(c->times));
  }
  puts("");
}

static void* run(void* rank) {
  Rank r = {.rank = (int)AT(rank)};
  Candidate* end = candidates + candidate_count;
  prepare(&r);
  for (Candidate* c = candidates; c < end; c++) {
    if (c->library) join(&r, c);
  }
  for (int s = 0; s < size_count; s++) {
    for (Candidate* c = candidates; c < end; c++) {
      if (c->library) check(&r, c, sizes[s]);
      choose_calls(&r, c, sizes[s]);
    }
    for (int round = 0; round < kRounds; round++) {
      for (Candidate* c = candidates; c < end; c++) {
        double time = burst(&r, c, sizes[s], c->calls, queued);
        if (r.rank == 0) c->times[round] = time;
      }
    }
    if (r.rank == 0) show_row(sizes[s]);
  }
  sync_ranks();
  return NULL;
}

/* Takes NAME=LIBRARY[,SETTING=VALUE...]. */
static Candidate load(char* text) {
  Candidate c = {.name = strsep(&text, "=")};
  const char* path = strsep(&text, ",");
  c.settings = text;
  c.library = path ? dlopen(path, RTLD_LAZY) : NULL;
  need(c.library != NULL, "a candidate's library cannot be loaded");
  c.all_reduce = find(c.library, "ncclAllReduce");
  c.send = find(c.library, "ncclSend");
  c.recv = find(c.library, "ncclRecv");
  c.group_start = find(c.library, "ncclGroupStart");
  c.group_end = find(c.library, "ncclGroupEnd");
  return c;
}

int main(int argc, char** argv) {
  const char* usage =
      "usage: threads [-a] [-p] [-q] RANKS BYTES[,BYTES...] NAME=LIBRARY[,SETTING=VALUE...]..., with up to 16 of each";
  for (int option; (option = getopt(argc, argv, "apq")) != -1;) {
    need(option != '?', usage);
    all_to_all |= option == 'a';
    pcie |= option == 'p';
    queued |= option == 'q';
  }
  argc -= optind - 1;
  argv += optind - 1;
  ranks = argc > 1 ? atoi(argv[1]) : 0;
  need(argc > 3 && argc - 3 <= kMax && ranks > 0 && ranks <= kMax, usage);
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
  CALL(driver, "cuDeviceGetCount", AT(&gpus));
  char gpu[256];
  CALL(driver, "cuDeviceGetName", AT(gpu), sizeof gpu, 0);
  for (Copy copy = kOnGpu; copy <= (pcie ? kBothWays : kOnGpu); copy++) {
    candidates[candidate_count++] = (Candidate){.name = copy_names[copy], .copy = copy};
  }
  for (int i = 3; i < argc; i++) candidates[candidate_count++] = load(argv[i]);
  printf("%d ranks, %s, microseconds%s\n%12s", ranks, gpu, queued ? " on the GPU" : "",
         all_to_all ? "bytes a pair" : "bytes");
  for (Candidate* c = candidates; c < candidates + candidate_count; c++) {
    printf(" %12s", c->name);
    if (c->copy == kBothWays) printf(" %12s", "PCIe limit");
  }
  puts("");
  pthread_t threads[kMax];
  pthread_barrier_init(&barrier, NULL, ranks);
  for (int rank = 0; rank < ranks; rank++) pthread_create(&threads[rank], NULL, run, (void*)AT(rank));
  for (int rank = 0; rank < ranks; rank++) pthread_join(threads[rank], NULL);
  _exit(0); /* Freeing memory waits for the whole GPU, so ranks that share one cannot leave one by one. */
}
