// Kernels that use goccl_device.h, for the tests. They run on a GPU from device.ptx, and on the driver's double.

#include "goccl_device.h"

struct Trial {
  gocclDeviceComm comm;
  gocclDeviceWindow window;
  unsigned long long count, rounds;
  unsigned* decision;  // wrong values, and waits that gave up
};

#define TRIAL extern "C" __global__ void __launch_bounds__(256)

GOCCL_INLINE void expect(const Trial& t, bool right) {
  if (!right) atomicAdd(t.decision, 1u);
}

GOCCL_INLINE bool waited(const Trial& t, bool ok) {
  if (!ok) atomicAdd(t.decision + 1, 1u);
  return ok;
}

GOCCL_INLINE unsigned pattern(unsigned round, unsigned from, unsigned long long i) {
  return 1000003 * round + 7919 * from + i + 1;
}

// Each block has `count` elements of the window, which it writes on the next member and checks on its own.
TRIAL passAround(const __grid_constant__ Trial t) {
  const gocclDeviceComm& c = t.comm;
  unsigned* own = (unsigned*)t.window.data + blockIdx.x * t.count;
  unsigned* next = goccl::pointer<unsigned>(t.window, (c.teamRank + 1) % c.teamSize) + blockIdx.x * t.count;
  for (unsigned round = 0; round < t.rounds; round++) {
    for (unsigned i = threadIdx.x; i < t.count; i += blockDim.x) next[i] = pattern(round, c.teamRank, i);
    if (!waited(t, goccl::barrier(c, blockIdx.x))) return;
    const unsigned previous = (c.teamRank + c.teamSize - 1) % c.teamSize;
    for (unsigned i = threadIdx.x; i < t.count; i += blockDim.x) expect(t, own[i] == pattern(round, previous, i));
    if (!waited(t, goccl::barrier(c, blockIdx.x))) return;
  }
}

// Each block has `count` words of the window for each member.
TRIAL exchange(const __grid_constant__ Trial t) {
  const gocclDeviceComm& c = t.comm;
  const unsigned total = c.teamSize * t.count;
  unsigned long long* words = (unsigned long long*)t.window.data + blockIdx.x * total;
  goccl::Exchange x(c, blockIdx.x);
  for (unsigned round = 0; round < t.rounds; round++) {
    for (unsigned i = threadIdx.x; i < total; i += blockDim.x)
      words[i] = 0x100000003ull * pattern(round, c.teamRank, i);
    if (!waited(t, x.allToAll(words, words, t.count))) return;
    for (unsigned i = threadIdx.x; i < total; i += blockDim.x) {
      expect(t, words[i] == 0x100000003ull * pattern(round, i / t.count, c.teamRank * t.count + i % t.count));
    }
  }
}

// Brings the first exchange to a few epochs before its numbers wrap around, keeping their parity.
TRIAL ageExchange(const __grid_constant__ Trial t) {
  unsigned* counter = (unsigned*)(t.comm.team_ + t.comm.teamRank * t.comm.stride_ + t.comm.exchanges_);
  if (threadIdx.x == 0 && blockIdx.x == 0) *counter = 0xfffffffa + *counter % 2;
}

// An all-reduce of `count` elements in place. With no rounds it is one pass; otherwise a reduce and a copy.
template <typename T>
GOCCL_INLINE void allReduce(const Trial& t, goccl::Op op) {
  const gocclDeviceComm& c = t.comm;
  const unsigned long long shares = gridDim.x * c.teamSize, share = blockIdx.x * c.teamSize + c.teamRank;
  const unsigned long long first = t.count * share / shares, count = t.count * (share + 1) / shares - first;
  if (!waited(t, goccl::barrier(c, blockIdx.x))) return;
  if (t.rounds == 0) {
    goccl::reduceCopy<T>(c, t.window, t.window, first, count, op);
  } else {
    goccl::reduce(c, (T*)t.window.data + first, t.window, first, count, op);
    goccl::copy(c, t.window, (T*)t.window.data + first, first, count);
  }
  waited(t, goccl::barrier(c, blockIdx.x));
}

TRIAL sumBFloat16(const __grid_constant__ Trial t) { allReduce<goccl::BFloat16>(t, goccl::Op::sum); }
TRIAL maxInt32(const __grid_constant__ Trial t) { allReduce<int>(t, goccl::Op::max); }

// Each block has a context, a signal, a counter and two runs of `count` elements. It puts the first into the next
// rank's second. A barrier alone covers the odd rounds.
TRIAL putAround(const __grid_constant__ Trial t) {
  const gocclDeviceComm& c = t.comm;
  const int index = blockIdx.x, next = (c.rank + 1) % c.size, previous = (c.rank + c.size - 1) % c.size;
  unsigned *out = (unsigned*)t.window.data + 2 * index * t.count, *in = out + t.count;
  goccl::Network network(c, index);
  for (unsigned round = 0; round < t.rounds; round++) {
    const bool signals = round % 2 == 0;
    for (unsigned i = threadIdx.x; i < t.count; i += blockDim.x) out[i] = pattern(round, c.rank, i);
    const bool arrived = network.put(next, t.window, 4 * (2 * index + 1) * t.count, out, 4 * t.count,
                                     signals ? index : goccl::none, index) &&
                         (signals ? network.signal(next, index, 2) && network.waitSignal(index, 3 * (round / 2 + 1))
                                  : network.barrier(index));
    if (!waited(t, arrived)) return;
    for (unsigned i = threadIdx.x; i < t.count; i += blockDim.x) expect(t, in[i] == pattern(round, previous, i));
    if (!waited(t, network.waitCounter(index, round + 1) && network.barrier(index))) return;
  }
}

// Waits for the first put of the previous rank's putAround.
TRIAL awaitPut(const __grid_constant__ Trial t) { waited(t, goccl::Network(t.comm, 0).waitSignal(blockIdx.x, 1)); }
