#pragma once

#include <goccl.h>

#include <atomic>
#include <chrono>
#include <exception>
#include <functional>
#include <string>
#include <torch/csrc/distributed/c10d/Store.hpp>
#include <torch/csrc/distributed/c10d/Utils.hpp>
#include <vector>

#include "process.h"
#include "receives.h"

namespace goccl {

// Owns a communicator. A backend shares it with its unfinished work.
class Comm {
 public:
  // Returns when all ranks have joined. They find each other through the store.
  Comm(c10d::Store& store, int rank, int size, const std::string& name, std::chrono::milliseconds timeout);
  // Joins some ranks of a parent. They need no store.
  Comm(const Comm& parent, const std::vector<int>& ranks, const std::string& name, std::chrono::milliseconds timeout);
  // Joins the ranks of a job that find each other at a `goccl serve`.
  Comm(const std::string& address, const std::string& job, int rank, int size, std::chrono::milliseconds timeout);
  // Joins the ranks that made these contacts. `joining` limits the wait for them.
  Comm(const std::vector<gocclContact>& contacts, int rank, const std::string& name, std::chrono::milliseconds timeout,
       std::chrono::milliseconds joining);
  // Makes a communicator that has no ranks yet, and refuses every call.
  Comm() : destroyed_(true) {}
  ~Comm();

  // The surviving ranks call these two, which work after a failure.
  std::vector<int> failedRanks(bool quorum) const;
  std::shared_ptr<Comm> shrink(const std::vector<int>& excluded, bool revoke, const std::string& name,
                               std::chrono::milliseconds timeout) const;

  // Throws after destroy.
  gocclComm handle() const;

  // These return the failure that ended the communicator, even after destroy. Being destroyed is not a failure.
  gocclResult status() const;
  std::exception_ptr failure() const;

  // Aborts at the program's request. GPU work that is queued after unfinished CUDA calls then runs, unless those calls
  // had already failed.
  void abort();
  // Aborts because a call cannot go on. GPU work that is queued after unfinished CUDA calls then never runs.
  void interrupt();

  // A failed CUDA call holds its stream, so that nothing reads its output. If the program learns of the failure before
  // it queues more work, the stream is released and the GPU stays usable. Otherwise the call must trap, which faults
  // the CUDA context, because queued work cannot be taken back.
  static constexpr uint64_t kAllCalls = UINT64_MAX;
  // Returns how many CUDA calls the communicator has made.
  uint64_t cudaCalls() const;
  // Makes the first `calls` CUDA calls trap if they fail. Throws the failure if their streams were already released.
  void trapOnFailure(uint64_t calls) const;
  // Call it when the program is about to be given the failure. It does nothing if there is none.
  void releaseStreams() const;

  // Whether TORCH_NCCL_BLOCKING_WAIT asks for every wait for a CUDA call to be on the host.
  bool blockingWait() const { return blockingWait_; }

  // Waits for unfinished calls, and throws if the ranks disagreed on the last ones.
  void destroy();

  // Whether this is a forked child's copy, which must be left alone.
  bool inherited() const { return forkDepth_ != forkDepth(); }

  std::atomic<int> cudaWorks{0};    // Live CUDA Works, which report the communicator's failure.
  std::atomic<int> cudaFutures{0};  // Collectives' futures, under a blocking wait, whose callbacks are yet to run.
  CopiedReceives copiedReceives;

 private:
  using Initializer = std::function<gocclResult(const gocclConfig*)>;

  void join(const std::string& name, std::chrono::milliseconds timeout, const Initializer& make);
  void recordFailure(gocclResult result);

  gocclComm handle_ = 0;
  std::atomic<bool> destroyed_{false};
  std::atomic<gocclResult> lastStatus_{gocclSuccess};  // The status when it was destroyed.
  std::string lastMessage_;                            // Written before lastStatus_.
  const bool blockingWait_ = c10d::getCvarBool({"TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT"}, false);
  const int forkDepth_ = forkDepth();
};

}  // namespace goccl
