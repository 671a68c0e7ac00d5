// peer.cu, compiled for the CPU. Each thread is a fiber. A block's turn lasts until all of its threads wait, so the
// lanes of a warp that store or load together are never seen apart, as on a GPU. Memory is sequentially consistent: a
// missing fence does not show here.
#undef _FORTIFY_SOURCE  // which forbids jumps between stacks
#include <setjmp.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <mutex>
#include <random>
#include <vector>

#include "cpu.h"

#define __noinline__
#define __shared__
#define __launch_bounds__(...)

namespace {

enum { pollsPerLook = 4, simulatedThreads = 96, messageWarps = 2, stackBytes = 32 << 10 };

struct Barrier {
  unsigned arrived;
  unsigned long long combined;
};

struct Fiber {
  jmp_buf place;
  alignas(64) char stack[stackBytes];
  enum { runnable, resting, blocked, ended } state;
  Barrier* at;
  unsigned long long answer;
};

struct ThreadBlock {
  Fiber fibers[simulatedThreads];
  Barrier named[4], warps[simulatedThreads / 32];
  alignas(16) char shared[48 << 10];
};

thread_local ThreadBlock* block;
thread_local std::minstd_rand* chance;
thread_local jmp_buf scheduler;

// Unlike swapcontext, this makes no system call.
__attribute__((noinline)) void jump(jmp_buf from, jmp_buf to) {
  if (_setjmp(from) == 0) _longjmp(to, 1);
}

void leave(Fiber& f) { jump(f.place, scheduler); }

void relax() {
  Fiber& f = block->fibers[threadIdx.x];
  f.state = Fiber::resting;
  leave(f);
}

thread_local bool trapped;

// The caller runs to its end, as no later statement of peer.cu touches memory.
void __trap() { trapped = true; }

void nap() {}

// Returns the bitwise or of what the threads have brought.
unsigned long long arriveAt(Barrier& b, unsigned threads, unsigned long long bits, bool mayRest) {
  Fiber& f = block->fibers[threadIdx.x];
  f.state = Fiber::blocked, f.at = &b, b.combined |= bits;
  if (++b.arrived == threads) {
    auto next = mayRest && (*chance)() % 8 == 0 ? Fiber::resting : Fiber::runnable;
    for (Fiber& other : block->fibers) {
      if (other.at == &b) other.state = next, other.at = nullptr, other.answer = b.combined;
    }
    b = {};
  }
  if (f.state != Fiber::runnable) leave(f);
  return f.answer;
}

template <int Name>
void syncThreads(unsigned threads) {
  arriveAt(block->named[Name], threads, 0, true);
}
unsigned long long syncWarp(unsigned long long bits) {
  return arriveAt(block->warps[threadIdx.x / 32], 32, bits, false);
}
unsigned vote(bool yes) { return syncWarp((unsigned)yes << threadIdx.x % 32); }
unsigned long long valueOf(unsigned thread, unsigned long long value) {
  return syncWarp(threadIdx.x % 32 == thread ? value : 0);
}
void __syncwarp() { syncWarp(0); }
int __popc(unsigned bits) { return __builtin_popcount(bits); }
int __ffs(unsigned bits) { return __builtin_ffs(bits); }
unsigned atomicAdd(unsigned* at, unsigned n) { return (*at += n) - n; }
template <typename T>
T atomicCAS(T* at, T from, T to) {
  return __sync_val_compare_and_swap(at, from, to);
}
void fenceGPU() {}
void fenceSystem() { __threadfence_system(); }
void fenceInOrder() { __threadfence_system(); }

template <typename T>
T peek(const T* at) {
  std::atomic_signal_fence(std::memory_order_seq_cst);
  return *at;
}
template <typename T, typename Value>
void poke(T* at, Value value) {
  std::atomic_signal_fence(std::memory_order_seq_cst);
  *at = value;
}
template <typename T>
T acquire(const T* at) {
  return peek(at);
}

}  // namespace

#include "peer.h"

static_assert(sizeof(Shared) <= sizeof ThreadBlock::shared);

enum Entry { channelsEntry, oneShotEntry, messagesEntry };

struct Launch {
  Entry entry;
  union {
    Call channels;
    OneShotCall oneShot;
    MessageCall messages;
  };
  std::vector<ThreadBlock*> blocks;
  std::minstd_rand chance;

  unsigned threads() const {
    return entry == channelsEntry ? simulatedThreads : entry == oneShotEntry ? 2 * warp : messageWarps * warp;
  }
};

static thread_local Launch* launch;
static std::mutex sparesLock;
static std::vector<ThreadBlock*> spares;  // whose fibers are parked

// A parked fiber may go on in another thread, so it must not keep the address of anything thread-local.
__attribute__((noinline)) static void park() {
  block->fibers[threadIdx.x].state = Fiber::ended;
  leave(block->fibers[threadIdx.x]);
}

__attribute__((noinline)) static void runThread() {
  switch (launch->entry) {
    case channelsEntry:
      return runChannel(launch->channels, *(Shared*)block->shared);
    case oneShotEntry:
      return OneShot{launch->oneShot, launch->oneShot.c, *(OneShotShared*)block->shared}.run();
    default:
      return serveMessages(launch->messages, *(StartedTable*)block->shared);
  }
}

static void runFiber() {
  for (;; runThread()) park();
}

__attribute__((noinline)) static void startFiber(Fiber& f) {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {f.stack, 0, stackBytes}, f.at = nullptr;
  makecontext(&context, runFiber, 0);
  if (_setjmp(scheduler) == 0) setcontext(&context);
}

static ThreadBlock* takeBlock(unsigned threads) {
  std::lock_guard<std::mutex> held(sparesLock);
  if (spares.empty()) {
    block = (ThreadBlock*)mmap(nullptr, sizeof *block, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    for (threadIdx.x = 0; threadIdx.x < simulatedThreads; threadIdx.x++) startFiber(block->fibers[threadIdx.x]);
  } else {
    block = spares.back(), spares.pop_back();
  }
  std::memset(block->shared, 0xcd, sizeof(Shared));
  for (unsigned i = 0; i < threads; i++) block->fibers[i].state = Fiber::runnable;
  return block;
}

// Returns NULL if the argument's size is wrong.
extern "C" void* beginBlocks(int entry, unsigned blocks, const void* argument, unsigned size, unsigned seed) {
  const unsigned sizes[] = {sizeof(Call), sizeof(OneShotCall), sizeof(MessageCall)};
  if (size != sizes[entry]) return nullptr;
  auto* l = new Launch{(Entry)entry, {}, {}, std::minstd_rand(seed)};
  std::memcpy(&l->channels, argument, size);
  while (blocks--) l->blocks.push_back(takeBlock(l->threads()));
  return l;
}

// The sizes of the other structures that package kernels mirrors, in the order of its test.
extern "C" unsigned sizeOfStructure(int i) {
  const unsigned sizes[] = {sizeof(Header),        sizeof(Credit),       sizeof(Connection), sizeof(Status),
                            sizeof(MessagePlaces), sizeof(MessageState), sizeof(Report),     sizeof(Message),
                            sizeof(Runs),          sizeof(Step),         sizeof(Handshakes), sizeof(StartedTable)};
  return sizes[i];
}

// Gives each block a turn, always on one thread. Returns a Progress, and frees the launch once all have ended.
extern "C" int resumeBlocks(void* begun) {
  launch = (Launch*)begun, chance = &launch->chance;
  gridDim = {(unsigned)launch->blocks.size(), 1}, blockDim = {launch->threads(), 1};
  bool over = true;
  trapped = false;
  for (blockIdx.x = 0; blockIdx.x < gridDim.x; blockIdx.x++) {
    block = launch->blocks[blockIdx.x];
    for (bool ran = true; ran;) {
      ran = false;
      for (unsigned i = 0, turn = (*chance)() % simulatedThreads; i < blockDim.x; i++) {
        threadIdx.x = (i + turn) % blockDim.x;
        if (Fiber& f = block->fibers[threadIdx.x]; f.state == Fiber::runnable) {
          jump(scheduler, f.place);
          ran = true;
        }
      }
    }
    for (Fiber& f : block->fibers) {
      if (f.state == Fiber::resting) f.state = Fiber::runnable;
      over = over && f.state == Fiber::ended;
    }
  }
  if (over) {
    std::lock_guard<std::mutex> held(sparesLock);
    spares.insert(spares.end(), launch->blocks.begin(), launch->blocks.end());
    delete launch;
  }
  return trapped ? kernelTrapped : over ? kernelEnded : kernelWaits;
}
