/* Communication inside your own CUDA kernels. docs/reference/device-api.md has the rules, and goccl.h the host's
 * functions.
 *
 * The structures are C, and are passed to kernels by value. The rest is C++17, for nvcc or NVRTC. A function marked
 * "block" must be called by all threads of a one-dimensional block, with equal arguments. If the communicator's
 * failure keeps one that returns bool from doing its work, it waits for the program to abort, revoke, shrink or destroy
 * the communicator, and then returns false. If none of those comes within GOCCL_HEARTBEAT_TIMEOUT, it traps. */
#ifndef GOCCL_DEVICE_H_
#define GOCCL_DEVICE_H_

/* Changes with anything that a compiled kernel knows of the library. */
#define GOCCL_DEVICE_LAYOUT 1

/* What a device communicator's kernels use. All ranks give the same. */
typedef struct gocclDeviceRequirements {
  int layout; /* GOCCL_DEVICE_LAYOUT */
  int barriers;
  int exchanges, slots; /* Low-latency all-to-alls, and the values that each takes for one member in an epoch. */
  int contexts, signals, counters; /* For goccl::Network. */
} gocclDeviceRequirements;

typedef struct gocclDeviceWindow {
  void* data; /* This rank's memory. */
  unsigned long long bytes;
  unsigned long long team_, stride_, id_;
} gocclDeviceWindow;

typedef struct gocclDeviceComm {
  int rank, size;
  int teamRank, teamSize; /* The team is the consecutive ranks whose memory a kernel can address. */
  unsigned barriers, exchanges, slots, contexts, signals, counters; /* As they were asked for. */
  unsigned long long team_, stride_, barriers_, exchanges_, tickets_, status_, drain_, queues_, counts_;
} gocclDeviceComm;

#if defined(__CUDACC__) || defined(GOCCL_ON_CPU)

#include "goccl/detail.h"

namespace goccl {

/* Where a member of the team has a window's memory. NULL if the window is not symmetric. */
template <typename T>
GOCCL_INLINE T* pointer(const gocclDeviceWindow& window, int teamRank) {
  return window.team_ ? (T*)(window.team_ + teamRank * window.stride_) : nullptr;
}

GOCCL_INLINE bool failed(const gocclDeviceComm& comm) { return ((detail::Status*)comm.status_)->failed; }

/* Block. Returns when a block of each member of the team has come to this barrier. What they wrote is then visible. */
GOCCL_INLINE bool barrier(const gocclDeviceComm& comm, unsigned index) {
  const auto words = [&](int member) { return detail::barrierWords(comm, member, index); };
  const unsigned epoch = words(comm.teamRank)[detail::teamEpoch] + 1;
  bool ok = true;
  __syncthreads();
  for (int member = threadIdx.x; member < comm.teamSize; member += blockDim.x) {
    __threadfence_system();
    words(member)[detail::arrivals + comm.teamRank] = epoch;
  }
  for (int member = threadIdx.x; member < comm.teamSize; member += blockDim.x) {
    ok = ok && detail::await((detail::Status*)comm.status_, comm.rank - comm.teamRank + member,
                             [&] { return (int)(words(comm.teamRank)[detail::arrivals + member] - epoch) >= 0; });
    __threadfence_system();
  }
  if (threadIdx.x == 0) words(comm.teamRank)[detail::teamEpoch] = epoch;
  return __syncthreads_and(detail::heldUnless(ok, (detail::Status*)comm.status_));
}

/* The low-latency all-to-all of one block of each member. A value travels with its flags in one 16-byte store, so it
 * needs no fence and no barrier. In each epoch a member must send to, and receive from, every other one. */
class Exchange {
 public:
  /* Block. */
  __device__ Exchange(const gocclDeviceComm& comm, unsigned index)
      : comm_(comm), at_(comm.exchanges_ + index * (1 + 2ull * comm.teamSize * comm.slots) * sizeof(detail::Line)) {
    epoch_ = *counter() + firstEpoch;
  }

  /* T has at most 8 bytes. A slot takes one value from each member in each epoch. */
  template <typename T>
  __device__ void send(int to, unsigned slot, T value) {
    static_assert(sizeof(T) <= 8, "a slot holds 8 bytes");
    unsigned long long bits = 0;
    memcpy(&bits, &value, sizeof value);
    detail::storeLine(line(to, comm_.teamRank, slot), {(unsigned)bits, epoch_, (unsigned)(bits >> 32), epoch_});
  }

  template <typename T>
  __device__ bool receive(int from, unsigned slot, T* value) {
    static_assert(sizeof(T) <= 8, "a slot holds 8 bytes");
    detail::Line got;
    if (!detail::await((detail::Status*)comm_.status_, comm_.rank - comm_.teamRank + from, [&] {
          got = detail::loadLine(line(comm_.teamRank, from, slot));
          return got.lowFlag == epoch_ && got.highFlag == epoch_;
        })) {
      return detail::heldUnless(false, (detail::Status*)comm_.status_);
    }
    const unsigned long long bits = got.low | (unsigned long long)got.high << 32;
    memcpy(value, &bits, sizeof *value);
    return true;
  }

  /* Block. Epochs take two sets of slots in turn, so a member may be one ahead of another. */
  __device__ void endEpoch() {
    __syncthreads();
    if (epoch_ + 2 < firstEpoch) { /* The numbers are about to repeat. */
      for (unsigned i = threadIdx.x; i < comm_.teamSize * comm_.slots; i += blockDim.x) {
        detail::storeLine(line(comm_.teamRank, 0, i), {});
      }
      __threadfence_system();
    }
    epoch_ = epoch_ + 1 == 0 ? firstEpoch : epoch_ + 1;
    if (threadIdx.x == 0) *counter() = epoch_ - firstEpoch;
    __syncthreads();
  }

  /* Block. One epoch, in which each member gets its `count` values of `from`. count is from 1 to the slots. */
  template <typename T>
  __device__ bool allToAll(T* to, const T* from, unsigned count) {
    const unsigned total = comm_.teamSize * count;
    bool ok = true;
    __syncthreads();
    for (unsigned i = threadIdx.x; i < total; i += blockDim.x) send(i / count, i % count, from[i]);
    for (unsigned i = threadIdx.x; i < total; i += blockDim.x) ok = ok && receive(i / count, i % count, to + i);
    ok = __syncthreads_and(ok);
    endEpoch();
    return ok;
  }

 private:
  enum : unsigned { firstEpoch = 2 }; /* Empty slots hold 0. */

  __device__ volatile unsigned* counter() const {
    return (unsigned*)(comm_.team_ + comm_.teamRank * comm_.stride_ + at_);
  }
  __device__ detail::Line* line(int owner, int sender, unsigned slot) const {
    return (detail::Line*)(comm_.team_ + owner * comm_.stride_ + at_) + 1 +
           (unsigned long long)(epoch_ % 2 * comm_.teamSize + sender) * comm_.slots + slot;
  }

  const gocclDeviceComm& comm_;
  const unsigned long long at_;
  unsigned epoch_;
};

/* The blocks from which goccl's own collectives are built, with their order and rounding. */

enum class Op { sum = detail::sum, product = detail::product, max = detail::maximum, min = detail::minimum };

/* They stand for the 16-bit types, so that no header of the toolkit is needed. Cast pointers to them. */
struct Float16 {
  unsigned short bits;
};
struct BFloat16 {
  unsigned short bits;
};

enum { maxPlaces = 16 };

/* Block. Reduces `count` elements of each source, and gives the result to each destination, which may be a source.
 * from(i) and to(i) return their addresses. There are from 1 to maxPlaces of each. T is float, double, Float16,
 * BFloat16 or an integer type. */
template <typename T, typename From, typename To>
GOCCL_INLINE void reduceCopy(int sources, From from, int destinations, To to, unsigned long long count,
                             Op op = Op::sum) {
  __shared__ unsigned long long places[2 * maxPlaces];
  if (sources < 1 || sources > maxPlaces || destinations < 1 || destinations > maxPlaces) __trap();
  __syncthreads();
  for (int i = threadIdx.x; i < sources + destinations; i += blockDim.x) {
    places[i] = i < sources ? (unsigned long long)from(i) : (unsigned long long)to(i - sources);
  }
  __syncthreads();
  detail::Move m = {};
  m.from = places, m.sources = sources, m.to = places + sources, m.destinations = destinations;
  m.bytes = count * sizeof(T), m.threads = blockDim.x, m.op = (unsigned)op;
  detail::moveAs((T*)nullptr, m);
  __syncthreads();
}

/* Block. Reduces the team's elements [first, first + count) of a symmetric window. */
template <typename T>
GOCCL_INLINE void reduce(const gocclDeviceComm& comm, T* to, const gocclDeviceWindow& from, unsigned long long first,
                         unsigned long long count, Op op = Op::sum) {
  reduceCopy<T>(
      comm.teamSize, [&](int member) { return pointer<T>(from, member) + first; }, 1, [&](int) { return to; }, count,
      op);
}

/* Block. Copies to those elements, on every member. */
template <typename T>
GOCCL_INLINE void copy(const gocclDeviceComm& comm, const gocclDeviceWindow& to, const T* from,
                       unsigned long long first, unsigned long long count) {
  reduceCopy<detail::Byte>(
      1, [&](int) { return from; }, comm.teamSize, [&](int member) { return pointer<T>(to, member) + first; },
      count * sizeof(T));
}

/* Block. Both, in one pass. The windows may be the same. */
template <typename T>
GOCCL_INLINE void reduceCopy(const gocclDeviceComm& comm, const gocclDeviceWindow& to, const gocclDeviceWindow& from,
                             unsigned long long first, unsigned long long count, Op op = Op::sum) {
  reduceCopy<T>(
      comm.teamSize, [&](int member) { return pointer<T>(from, member) + first; }, comm.teamSize,
      [&](int member) { return pointer<T>(to, member) + first; }, count, op);
}

enum { none = -1 };

/* Puts and signals to any rank, on any host. Those of one context arrive at each rank in the order that they were made.
 * Every method is a block's. Signals and counters belong to the device communicator, start at 0 and only grow. */
class Network {
 public:
  __device__ Network(const gocclDeviceComm& comm, unsigned context) : comm_(comm), context_(context) {}

  /* Writes into a rank's part of a window. `from` may be changed on return. Then adds 1 to that rank's signal, and to
   * this rank's counter once the data has left this process. */
  __device__ bool put(int rank, const gocclDeviceWindow& window, unsigned long long offset, const void* from,
                      unsigned long long bytes, int signal = none, int counter = none) {
    unsigned long long done = 0;
    do {
      const bool last = bytes - done <= detail::chunkBytes;
      const unsigned long long length = last ? bytes - done : (unsigned long long)detail::chunkBytes;
      if (!post({offset + done, length, 1, (unsigned)rank, (unsigned)window.id_, last ? own(signal) : none,
                 last ? counter : none},
                (const char*)from + done)) {
        return false;
      }
      done += length;
    } while (done < bytes);
    return true;
  }

  __device__ bool signal(int rank, int signal, unsigned long long add = 1) {
    return post({0, 0, add, (unsigned)rank, 0, own(signal), none}, nullptr);
  }

  /* Waits until a signal is at least `value`. The data that was put before it is then in place. */
  __device__ bool waitSignal(int signal, unsigned long long value) {
    return heldUnless(detail::awaitSignal(status(), (detail::Drain*)comm_.drain_, counts() + signal, value));
  }

  __device__ bool waitCounter(int counter, unsigned long long value) {
    return heldUnless(detail::firstThread([&] {
      return detail::await(status(), detail::ownHost, [&] { return counts()[allSignals() + counter] >= value; });
    }));
  }

  /* Returns when a block of every rank has come to this barrier, and what each had put on its context is in place. */
  __device__ bool barrier(unsigned index) {
    volatile unsigned long long* passed = (unsigned long long*)detail::barrierWords(comm_, comm_.teamRank, index);
    const unsigned long long epoch = *passed;
    const int signal = comm_.signals + 2 * index + epoch % 2; /* A rank may be one epoch ahead. */
    bool ok = true;
    for (int i = 0; i < comm_.size && ok; i++) {
      ok = post({0, 0, 1, (unsigned)((comm_.rank + i) % comm_.size), 0, signal, none}, nullptr);
    }
    ok = ok && waitSignal(signal, (epoch / 2 + 1) * comm_.size);
    if (threadIdx.x == 0) *passed = epoch + 1;
    __syncthreads();
    return ok;
  }

 private:
  __device__ detail::Status* status() const { return (detail::Status*)comm_.status_; }
  __device__ bool heldUnless(bool ok) const { return detail::heldUnless(ok, status()); }
  __device__ volatile unsigned long long* counts() const { return (unsigned long long*)comm_.counts_; }
  __device__ unsigned allSignals() const { return comm_.signals + 2 * comm_.barriers; }

  /* The host refuses a signal that is out of range. This keeps it from being taken for a barrier's. */
  __device__ int own(int signal) const { return signal < (int)comm_.signals ? signal : 0x7fffffff; }

  __device__ bool post(const detail::Label& label, const void* from) {
    if (context_ >= comm_.contexts) __trap();
    return heldUnless(detail::post(status(), (detail::Queue*)comm_.queues_ + context_,
                                   (unsigned long long*)comm_.tickets_ + context_, label, from));
  }

  const gocclDeviceComm& comm_;
  const unsigned context_;
};

}  // namespace goccl

#endif
#endif
