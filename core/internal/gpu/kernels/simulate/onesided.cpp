// onesided.cu and the tests' kernels, compiled for the CPU. Each thread is a fiber, and a block's turn lasts until all
// of its threads wait. Memory is sequentially consistent: a missing fence does not show here.
#include <ucontext.h>

#include <string>
#include <vector>

#include "cpu.h"

#define GOCCL_ON_CPU
#define __noinline__
#define __shared__ static thread_local  // No thread rests between writing such memory and its last use.
#define __launch_bounds__(...)

namespace {

enum { pollsPerLook = 4, blockThreads = 3 };

struct Thread {
  ucontext_t place;
  std::vector<char> stack = std::vector<char>(128 << 10);
  enum { runnable, resting, blocked, ended } state = runnable;
};

struct Block {
  Thread threads[blockThreads];
  unsigned arrived = 0;
  bool all = true, answer = true;
};

struct Run {
  void (*kernel)(const void*);
  std::vector<char> argument;
  std::vector<Block> blocks;
  ucontext_t scheduler;
  bool trapped = false;
};

thread_local Run* current;

void stop(decltype(Thread::state) state) {
  Thread& t = current->blocks[blockIdx.x].threads[threadIdx.x];
  t.state = state;
  swapcontext(&t.place, &current->scheduler);
}

void relax() { stop(Thread::resting); }

bool __syncthreads_and(bool yes) {
  Block& b = current->blocks[blockIdx.x];
  b.all = b.all && yes;
  if (++b.arrived < blockThreads) {
    stop(Thread::blocked);
  } else {
    for (Thread& t : b.threads) t.state = Thread::runnable;
    b.arrived = 0, b.answer = b.all, b.all = true;
  }
  return b.answer;
}

void __syncthreads() { __syncthreads_and(true); }
void __threadfence() {}
void __trap() {
  current->trapped = true;
  stop(Thread::ended);
}

template <typename T>
T atomicAdd(T* at, T n) {
  return (*at += n) - n;
}
unsigned atomicExch(unsigned* at, unsigned value) { return __atomic_exchange_n(at, value, __ATOMIC_SEQ_CST); }
unsigned atomicCAS(unsigned* at, unsigned old, unsigned value) { return __sync_val_compare_and_swap(at, old, value); }

void runThread() {
  current->kernel(current->argument.data());
  stop(Thread::ended);
}

__attribute__((noinline)) void start(Thread& t) {
  getcontext(&t.place);
  t.place.uc_stack = {t.stack.data(), 0, t.stack.size()};
  makecontext(&t.place, runThread, 0);
}

}  // namespace

#include "onesided.h"
#include "trials.h"

static_assert(sizeof(Queue) == 4096 + queueDepth * chunkBytes && sizeof(Drain) == 16);

// Returns NULL if the name or the argument's size is wrong.
extern "C" void* beginOneSided(const char* name, unsigned blocks, const void* argument, unsigned size) {
  void (*kernel)(const void*) = nullptr;
#define FIND(f, Argument) \
  if (name == std::string(#f) && size == sizeof(Argument)) kernel = [](const void* a) { f(*(const Argument*)a); };
  FIND(putDirectly, Put) FIND(putThroughHost, Put) FIND(land, Land);
  FIND(passAround, Trial) FIND(exchange, Trial) FIND(ageExchange, Trial);
  FIND(sumBFloat16, Trial) FIND(maxInt32, Trial) FIND(putAround, Trial) FIND(awaitPut, Trial);
  if (!kernel) return nullptr;
  Run* run = new Run{kernel, {(const char*)argument, (const char*)argument + size}, std::vector<Block>(blocks), {}};
  for (Block& b : run->blocks) {
    for (Thread& t : b.threads) start(t);
  }
  return run;
}

// Gives each block a turn, always on one thread. Returns a Progress, and frees the run unless it waits.
extern "C" int resumeOneSided(void* begun) {
  current = (Run*)begun;
  gridDim = {(unsigned)current->blocks.size(), 1}, blockDim = {blockThreads, 1};
  bool over = true;
  for (blockIdx.x = 0; blockIdx.x < gridDim.x; blockIdx.x++) {
    Block& b = current->blocks[blockIdx.x];
    for (bool ran = true; ran;) {
      ran = false;
      for (threadIdx.x = 0; threadIdx.x < blockThreads; threadIdx.x++) {
        if (Thread& t = b.threads[threadIdx.x]; t.state == Thread::runnable) {
          swapcontext(&current->scheduler, &t.place);
          ran = true;
        }
      }
    }
    for (Thread& t : b.threads) {
      if (t.state == Thread::resting) t.state = Thread::runnable;
      over = over && t.state == Thread::ended;
    }
  }
  const Progress progress = current->trapped ? kernelTrapped : over ? kernelEnded : kernelWaits;
  if (progress != kernelWaits) delete current;
  return progress;
}
