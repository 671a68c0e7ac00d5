// What a group must recordFailure of CUDA streams: to order the copies around its collectives, and for its barriers.
#pragma once

#include <c10/core/Event.h>
#include <c10/core/Stream.h>

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "comm.h"

namespace goccl {

// Whether a CUDA graph is being captured on the stream.
bool isCapturing(const c10::Stream& stream);

// Marks the present end of a stream's work with an event. Every use of the event selects its GPU first. CUDA would
// otherwise make a context on the thread's current GPU, which is GPU 0 unless the thread has chosen another.
class StreamMark {
 public:
  explicit StreamMark(const c10::Stream& stream);
  ~StreamMark();

  bool reached() const;

 private:
  const c10::Device device_;
  std::optional<c10::Event> event_;
};

// Says whether a call may start now. It does not block, and throws if the call will never be able to start.
using StartCondition = std::function<bool()>;

// Blocks until `ready` returns true. An exception aborts the group, since the other ranks would wait for the call.
void waitUntilReady(const StartCondition& ready, Comm& comm);

// Its methods are safe for concurrent use.
class Streams {
 public:
  // Records that the group has made a call on this GPU.
  void noteDevice(c10::Device device) { device_ = device.index(); }

  // Call it before enqueueing collectives on `stream`. The core orders a group's collectives whatever their streams,
  // but knows nothing of the copies to and from staging tensors. So if these collectives or the last ones have copies,
  // `stream` is made to wait for the stream of the last ones.
  void order(const c10::Stream& stream, bool hasCopies);

  // Returns a condition that holds once the work now enqueued has run, or an empty one if there is no such work. It
  // covers `side`, the current stream of the group's GPU, and that of GPU `named` if the process already uses that GPU.
  // The condition also holds once `comm` has failed. It throws after `timeout` seconds, unless that is 0.
  StartCondition barrierCondition(std::optional<int64_t> named, const std::optional<c10::Stream>& side,
                                  std::shared_ptr<Comm> comm, double timeout) const;

  // Remembers an asynchronous barrier that is waiting for the GPU before it starts. `started` tries to start it, and
  // says whether it has started.
  void deferBarrier(StartCondition started);

  // Blocks until that barrier has started, if there is one. The group's next CPU collective must not overtake it.
  void startDeferredBarrier(Comm& comm);

 private:
  std::atomic<c10::DeviceIndex> device_{-1};  // Negative until the group's first CUDA call.
  std::atomic<bool> hasDeferredBarrier_{false};

  std::mutex mutex_;  // Guards what follows.
  std::optional<c10::Stream> lastStream_;
  bool lastHadCopies_ = false;
  StartCondition deferredBarrier_;
};

}  // namespace goccl
