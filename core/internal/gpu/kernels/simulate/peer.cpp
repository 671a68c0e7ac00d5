// peer.cu, compiled for the CPU. Each thread is a fiber. A block's turn lasts until all of its threads wait, so the
// lanes of a warp that store or load together are never seen apart, as on a GPU. Memory is sequentially consistent: a
// missing fence does not show here.
#include <sys/mman.h>
#include <ucontext.h>

#include <memory>
#include <random>
#include <vector>

#include "cpu.h"

#define __noinline__
#define __shared__
#define __launch_bounds__(...)

namespace {

enum { pollsPerLook = 4, simulatedThreads = 96, stackBytes = 32 << 10 };

struct Barrier {
  unsigned arrived;
  bool any;
};

struct Fiber {
  ucontext_t context;
  enum { runnable, resting, blocked, ended } state;
  Barrier* at;
  bool answer;
};

struct ThreadBlock {
  Fiber fibers[simulatedThreads];
  Barrier named[2], warps[simulatedThreads / 32];
  alignas(16) char shared[48 << 10];
};

thread_local ThreadBlock* block;
thread_local std::minstd_rand* chance;
thread_local ucontext_t scheduler;

void leave(Fiber& f) { swapcontext(&f.context, &scheduler); }

void relax() {
  Fiber& f = block->fibers[threadIdx.x];
  f.state = Fiber::resting;
  leave(f);
}

bool meetAt(Barrier& b, unsigned threads, bool yes, bool mayRest) {
  Fiber& f = block->fibers[threadIdx.x];
  f.state = Fiber::blocked, f.at = &b, b.any |= yes;
  if (++b.arrived == threads) {
    auto next = mayRest && (*chance)() % 8 == 0 ? Fiber::resting : Fiber::runnable;
    for (Fiber& other : block->fibers) {
      if (other.at == &b) other.state = next, other.at = nullptr, other.answer = b.any;
    }
    b = {};
  }
  if (f.state != Fiber::runnable) leave(f);
  return f.answer;
}

template <int Name>
bool meet(unsigned threads, bool yes) {
  return meetAt(block->named[Name], threads, yes, true);
}
bool anyInWarp(bool yes) { return meetAt(block->warps[threadIdx.x / 32], 32, yes, false); }
void __syncwarp() { anyInWarp(false); }
int __popc(unsigned bits) { return __builtin_popcount(bits); }
unsigned atomicAdd(unsigned* at, unsigned n) { return (*at += n) - n; }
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
unsigned acquire(const unsigned* at) { return peek(at); }

}  // namespace

#include "peer.h"

static_assert(sizeof(Shared) <= sizeof ThreadBlock::shared && sizeof(Arena) == 256 && sizeof(Link) == 256);

struct Launch {
  Call call;
  unsigned size;
  std::unique_ptr<ThreadBlock[]> blocks;
  char* stacks;
  std::minstd_rand chance;

  size_t allStacks() const { return (size_t)size * simulatedThreads * stackBytes; }
};

static thread_local Launch* launch;

static void runFiber() {
  Channel{launch->call, *(Shared*)block->shared, 0, 0, 0}.run();
  block->fibers[threadIdx.x].state = Fiber::ended;
  setcontext(&scheduler);
}

// Returns NULL if the argument's size is wrong.
extern "C" void* beginChannels(unsigned blocks, const void* argument, unsigned size, unsigned seed) {
  if (size != sizeof(Call)) return nullptr;
  auto* l = new Launch{{}, blocks, std::make_unique<ThreadBlock[]>(blocks), nullptr, std::minstd_rand(seed)};
  std::memcpy(&l->call, argument, size);
  char* stack = l->stacks =
      (char*)mmap(nullptr, l->allStacks(), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  for (unsigned i = 0; i < blocks; i++) {
    std::memset(l->blocks[i].shared, 0xcd, sizeof(Shared));
    for (Fiber& f : l->blocks[i].fibers) {
      getcontext(&f.context);
      f.context.uc_stack = {stack, 0, stackBytes}, stack += stackBytes;
      makecontext(&f.context, runFiber, 0);
    }
  }
  return l;
}

// Gives each block a turn, always on one thread. Returns 1, and frees the launch, once all have ended.
extern "C" int resumeChannels(void* begun) {
  launch = (Launch*)begun, chance = &launch->chance;
  gridDim = {launch->size, 1}, blockDim = {simulatedThreads, 1};
  bool over = true;
  for (blockIdx.x = 0; blockIdx.x < gridDim.x; blockIdx.x++) {
    block = &launch->blocks[blockIdx.x];
    for (bool ran = true; ran;) {
      ran = false;
      for (unsigned i = 0, turn = (*chance)() % simulatedThreads; i < simulatedThreads; i++) {
        threadIdx.x = (i + turn) % simulatedThreads;
        if (Fiber& f = block->fibers[threadIdx.x]; f.state == Fiber::runnable) {
          swapcontext(&scheduler, &f.context);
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
    munmap(launch->stacks, launch->allStacks());
    delete launch;
  }
  return over;
}
