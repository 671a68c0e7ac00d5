// What goccl_device.h shares with the library's own kernels. It is not an interface. The structures are mirrored in
// core/internal/gpu/kernels/onesided.go.
#ifndef GOCCL_DETAIL_H_
#define GOCCL_DETAIL_H_

#define GOCCL_INLINE static __device__ __forceinline__

namespace goccl {

struct Float16;
struct BFloat16;

namespace detail {

#ifdef INLINE
#error "include goccl_device.h before defining INLINE"
#endif
#include "hold.h"
#include "move.h"
#undef INLINE
#undef EACH_LANE
#undef EACH_LOAD

struct alignas(16) Line {
  u32 low, lowFlag, high, highFlag;
};

#ifdef __CUDACC__
enum { pollsPerLook = 4096 };

GOCCL_INLINE void relax() {}

GOCCL_INLINE void storeLine(Line* at, Line l) {
  asm volatile("st.volatile.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(at), "r"(l.low), "r"(l.lowFlag), "r"(l.high),
               "r"(l.highFlag)
               : "memory");
}

GOCCL_INLINE Line loadLine(const Line* at) {
  Line l;
  asm volatile("ld.volatile.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(l.low), "=r"(l.lowFlag), "=r"(l.high), "=r"(l.highFlag)
               : "l"(at)
               : "memory");
  return l;
}
#else
inline void storeLine(Line* at, Line l) { *at = l; }
inline Line loadLine(const Line* at) { return *at; }
#endif

enum { chunkBytes = 128 << 10, queueDepth = 16 };

// Label says what to do with a chunk. In the inbox, offset is an address.
struct Label {
  u64 offset, bytes, value;
  u32 rank, window;
  int signal, counter;
};

// Queue is in pinned memory. Chunk number n is at n % queueDepth, and is there once its `ready` is n + 1.
struct Queue {
  alignas(64) volatile u64 taken;
  struct alignas(64) {
    volatile u64 ready;
    Label label;
  } chunks[queueDepth];
  alignas(4096) u8 payloads[queueDepth][chunkBytes];
};

// Status is what a rank's kernels and its host tell each other. It is in pinned memory.
struct Status {
  volatile u64 failed;
  volatile u64 awaited;   // what some kernel has waited long for: a rank or anyRank, less ownHost
  volatile u64 resumed;   // such a wait has ended
  volatile u64 refused;   // a put that met a closed window: its id, and the rank in the high half
  volatile u64 accepted;  // chunks that have reached the host, in the inbox or not
  volatile u64 draining;  // the count that a kernel may be bringing to their windows, or 0
  Queue* volatile inbox;
  HoldState* volatile holdState;
};

// Drain is in the GPU's memory.
struct Drain {
  volatile u64 taken;
  u32 lock;
};

enum { ownHost = -2, anyRank = -1 };

template <typename Ready>
GOCCL_INLINE bool await(Status* status, int whom, Ready ready) {
  bool told = false;
  for (u32 polls = 1; !ready(); polls++) {
    if (polls % pollsPerLook == 0) {
      if (status->failed) return false;
      if (whom != ownHost) status->awaited = whom - ownHost, told = true;
    }
    relax();
  }
  if (told) status->awaited = 0, status->resumed = 1;
  return true;
}

// Returns the result of a wait in a program's kernel. The kernel may ignore a failure, so one holds the stream first.
GOCCL_INLINE bool heldUnless(bool ok, Status* status) {
  if (!ok) holdStream({status->holdState, 0});
  return ok;
}

// Runs f on a block's first thread, between barriers, and gives all threads its result.
template <typename F>
GOCCL_INLINE u64 firstThread(F f) {
  __shared__ u64 shared;
  __syncthreads();
  if (threadIdx.x == 0) {
    const u64 result = f();
    shared = result;
  }
  __syncthreads();
  return shared;
}

GOCCL_INLINE void copyBytes(u64 to, u64 from, u64 bytes) {
  Move m = {};
  m.from = &from, m.to = &to, m.sources = m.destinations = 1, m.bytes = bytes, m.threads = blockDim.x;
  move(m, false, 0);
}

// Gives the host a chunk. Several blocks may do so at once: the counter at `tickets` sets their order.
GOCCL_INLINE bool post(Status* status, Queue* queue, u64* tickets, const Label& label, const void* from) {
  const u64 ready = firstThread([&] {
    const u64 ticket = atomicAdd(tickets, 1ull);
    const bool room = !status->failed && await(status, ownHost, [&] { return queue->taken + queueDepth > ticket; });
    return room ? ticket + 1 : 0;
  });
  if (!ready) return false;
  const u32 place = (ready - 1) % queueDepth;
  copyBytes((u64)queue->payloads[place], (u64)from, label.bytes);
  __syncthreads();
  if (threadIdx.x == 0) {
    queue->chunks[place].label = label;
    __threadfence_system();
    queue->chunks[place].ready = ready;
  }
  return true;
}

// Moves what has reached the host into its windows. Whoever needs the data does it, since a copy that the host enqueued
// could be held up by that very waiter.
GOCCL_INLINE bool drain(Status* status, Drain* d) {
  enum { gaveUp, finished, locked };
  const u64 goal = firstThread([&] { return status->accepted; });
  for (;;) {
    const u64 state = firstThread([&] {
      u64 found = gaveUp;
      await(status, ownHost, [&] {
        if (d->taken >= goal) return found = finished, true;
        if (atomicCAS(&d->lock, 0u, 1u) != 0) return false;
        __threadfence();
        if (status->inbox->chunks[d->taken % queueDepth].ready == d->taken + 1) return found = locked, true;
        atomicExch(&d->lock, 0u);
        return false;
      });
      // A host that fails cancels the chunks, and then waits for this to change.
      if (found == locked) status->draining = d->taken + 1;
      __threadfence_system();
      return found;
    });
    if (state != locked) return state == finished;
    Queue* inbox = status->inbox;
    const u64 number = d->taken;
    const volatile Label& label = inbox->chunks[number % queueDepth].label;
    const u64 bytes = firstThread([&] { return label.bytes; }), to = firstThread([&] { return label.offset; });
    copyBytes(to, (u64)inbox->payloads[number % queueDepth], bytes);
    __syncthreads();
    if (threadIdx.x == 0) {
      __threadfence_system();
      d->taken = number + 1, inbox->taken = number + 1, status->draining = 0;
      __threadfence_system();
      atomicExch(&d->lock, 0u);
    }
  }
}

GOCCL_INLINE bool awaitSignal(Status* status, Drain* d, const volatile u64* signal, u64 value) {
  enum { gaveUp, arrived, hasChunks };
  for (;;) {
    const u64 state = firstThread([&] {
      u64 found = gaveUp;
      await(status, anyRank, [&] {
        found = *signal >= value ? arrived : status->accepted > d->taken ? hasChunks : gaveUp;
        return found != gaveUp;
      });
      __threadfence_system();
      return found;
    });
    if (state == gaveUp || !drain(status, d)) return false;
    // A failure empties the chunks that had not landed.
    if (state == arrived) return firstThread([&] { return !status->failed; });
  }
}

// A barrier's words. The first two count its passes over the network.
enum { teamEpoch = 2, arrivals = 4 };

GOCCL_INLINE volatile u32* barrierWords(const gocclDeviceComm& comm, int member, u32 index) {
  return (u32*)(comm.team_ + member * comm.stride_ + comm.barriers_) +
         (u64)index * (arrivals + (comm.teamSize + 1) / 2 * 2);
}

template <typename F>
GOCCL_INLINE void fold(const Move& m) {
  u64 bits = 0;
  for (u32 i = 0; i < m.sources + m.destinations; i++) bits |= m.from[i];  // the two lists are adjacent
  reduce<F>(m, bits % 16 == 0 ? m.bytes / 16 * 16 : 0);
}

struct Byte {
  u8 bits;
};

GOCCL_INLINE void moveAs(Byte*, const Move& m) { move(m, false, 0); }

template <typename T>
struct FormatOf {
  enum { flavor = (T)-1 < (T)1 ? isSigned : plain };
  static_assert((T)1 / (T)2 == 0 && (T)2 != (T)1, "goccl cannot reduce this type");
  static __device__ auto format() {
    if constexpr (sizeof(T) == 1) return Integer<u8, u32>();
    if constexpr (sizeof(T) == 2) return Integer<u16, u32>();
    if constexpr (sizeof(T) == 4) return Integer<u32, u32>();
    if constexpr (sizeof(T) == 8) return Integer<u64, u64>();
  }
};

template <typename F>
struct Named {
  enum { flavor = plain };
  static __device__ F format() { return {}; }
};
template <>
struct FormatOf<float> : Named<Float32> {};
template <>
struct FormatOf<double> : Named<Float64> {};
template <>
struct FormatOf<goccl::Float16> : Named<Float16> {};
template <>
struct FormatOf<goccl::BFloat16> : Named<BFloat16> {};

template <typename T>
GOCCL_INLINE void moveAs(T*, Move m) {
  m.flavor = FormatOf<T>::flavor;
  fold<decltype(FormatOf<T>::format())>(m);
}

}  // namespace detail
}  // namespace goccl

#endif
