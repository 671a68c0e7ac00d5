/* A slow, plain library with NCCL's ABI from before 2.28, for host memory and small buffers. The benchmark's tests use
 * it as a reference that shares no code with the benchmark. Compiling with -DFAULT=kName plants a fault in rank 1. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <math.h>
#include <pthread.h>
#include <signal.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { kNone, kLastElement, kSkip, kOverrun, kStale, kLate, kCrash, kError, kHang, kDestroy };
#ifndef FAULT
#define FAULT kNone
#endif

enum { kRanks = 8, kBytes = 1 << 20 };

typedef struct {
  char path[128];
} Id;

static struct {
  pthread_barrier_t barrier;
  volatile int ready;
  char messages[kRanks][kRanks][kBytes]; /* From, to. */
}* shared;

static int rank, size;
static const size_t kWidth[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};
static const int kExponentBits[] = {0, 0, 0, 0, 0, 0, 5, 8, 11, 8, 4, 5};

static struct {
  void* data;
  size_t bytes;
  int peer;
} receives[kRanks];
static int receive_count;

static void barrier(void) { pthread_barrier_wait(&shared->barrier); }

int ncclGetVersion(int* version) {
  *version = 21203;
  return 0;
}
const char* ncclGetErrorString(int result) { return result ? "planted failure" : "no error"; }
int ncclCommDestroy(void* comm) { return FAULT == kDestroy && rank == 1 ? 5 : 0; }

int ncclGetUniqueId(Id* id) {
  int fd = memfd_create("toy", 0);
  snprintf(id->path, sizeof id->path, "/proc/%d/fd/%d", getpid(), fd);
  return ftruncate(fd, sizeof *shared) ? 2 : 0;
}

int ncclCommInitRank(void** comm, int given_size, Id id, int given_rank) {
  rank = given_rank;
  size = given_size;
  *comm = shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED, open(id.path, O_RDWR), 0);
  if (shared == MAP_FAILED || size > kRanks) return 2;
  if (rank == 0) {
    pthread_barrierattr_t attributes;
    pthread_barrierattr_init(&attributes);
    pthread_barrierattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
    pthread_barrier_init(&shared->barrier, &attributes, size);
    __sync_synchronize();
    shared->ready = 1;
  }
  while (!shared->ready) usleep(100);
  return 0;
}

/* Positive floats, scaled so that the smallest normal one is 1. One that is subnormal or too large ends the process,
 * which is how the tests know that timed data stays ordinary. */
static long double decode(uint64_t bits, int type) {
  int fraction = 8 * kWidth[type] - 1 - kExponentBits[type], exponent = bits >> fraction;
  if (bits == 0) return 0;
  if (exponent == 0 || exponent >= (1 << kExponentBits[type]) - 1) raise(SIGFPE);
  return ldexpl(1 + ldexpl(bits & ((1ull << fraction) - 1), -fraction), exponent - 1);
}

static uint64_t encode(long double value, int type) {
  int fraction = 8 * kWidth[type] - 1 - kExponentBits[type], exponent;
  if (value == 0) return 0;
  long double mantissa = 2 * frexpl(value, &exponent) - 1;
  uint64_t bits = ((uint64_t)exponent << fraction) + (uint64_t)ldexpl(mantissa, fraction);
  decode(bits, type);
  return bits;
}

static void sum(char* out, size_t first, size_t count, int type) {
  for (size_t i = 0, width = kWidth[type]; i < count; i++) {
    uint64_t whole = 0;
    long double real = 0;
    for (int from = 0; from < size; from++) {
      uint64_t bits = 0;
      memcpy(&bits, shared->messages[from][0] + (first + i) * width, width);
      whole += bits;
      if (kExponentBits[type]) real += decode(bits, type);
    }
    if (kExponentBits[type]) whole = encode(real, type);
    memcpy(out + i * width, &whole, width);
  }
}

static void publish(const void* data, size_t bytes) {
  barrier();
  if (data) memcpy(shared->messages[rank][0], data, bytes);
  barrier();
}

int ncclAllReduce(const void* send, char* recv, size_t count, int type, int op, void* comm, void* stream) {
  static int calls, streak;
  size_t bytes = count * kWidth[type];
  int fault = rank == 1 && count > 1 ? FAULT : kNone; /* One element is the benchmark's barrier. */
  calls += count > 1;
  streak = count > 1 ? streak + 1 : 0;
  if (fault == kCrash) raise(SIGKILL);
  if (fault == kError) return 3;
  if (fault == kHang) {
    puts("hanging");
    fflush(stdout);
    pause();
  }
  static char first[kBytes];
  publish(send, bytes);
  if (fault != kSkip) sum(recv, 0, count, type);
  if (fault == kLastElement || (fault == kLate && streak > 1)) recv[bytes - kWidth[type]] ^= 1;
  if (fault == kOverrun) recv[bytes] = 0;
  if (fault == kStale && calls == 1) memcpy(first, recv, bytes);
  if (fault == kStale && calls > 1) memcpy(recv, first, bytes);
  return 0;
}

int ncclReduce(const void* send, void* recv, size_t count, int type, int op, int root, void* comm, void* stream) {
  publish(send, count * kWidth[type]);
  if (rank == root) sum(recv, 0, count, type);
  return 0;
}

int ncclReduceScatter(const void* send, void* recv, size_t count, int type, int op, void* comm, void* stream) {
  publish(send, size * count * kWidth[type]);
  sum(recv, rank * count, count, type);
  return 0;
}

int ncclBroadcast(const void* send, void* recv, size_t count, int type, int root, void* comm, void* stream) {
  publish(rank == root ? send : NULL, count * kWidth[type]);
  memcpy(recv, shared->messages[root][0], count * kWidth[type]);
  return 0;
}

int ncclAllGather(const void* send, char* recv, size_t count, int type, void* comm, void* stream) {
  size_t bytes = count * kWidth[type];
  publish(send, bytes);
  for (int from = 0; from < size; from++) memcpy(recv + from * bytes, shared->messages[from][0], bytes);
  return 0;
}

/* Sends and receives work only in a group that every rank enters. */
int ncclGroupStart(void) {
  barrier();
  receive_count = 0;
  return 0;
}

int ncclSend(const void* data, size_t count, int type, int peer, void* comm, void* stream) {
  memcpy(shared->messages[rank][peer], data, count * kWidth[type]);
  return 0;
}

int ncclRecv(void* data, size_t count, int type, int peer, void* comm, void* stream) {
  receives[receive_count].data = data;
  receives[receive_count].bytes = count * kWidth[type];
  receives[receive_count].peer = peer;
  receive_count++;
  return 0;
}

int ncclGroupEnd(void) {
  barrier();
  for (int i = 0; i < receive_count; i++)
    memcpy(receives[i].data, shared->messages[receives[i].peer][rank], receives[i].bytes);
  return 0;
}
