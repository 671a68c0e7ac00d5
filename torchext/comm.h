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
  // The same for some ranks of a parent, which need no store.
  Comm(const Comm& parent, const std::vector<int>& ranks, const std::string& name, std::chrono::milliseconds timeout);
  // The same for the ranks of a job at a `goccl serve`.
  Comm(const std::string& address, const std::string& job, int rank, int size, std::chrono::milliseconds timeout);
  // The same for the ranks that made these contacts, with a limit of its own on joining.
  Comm(const std::vector<gocclContact>& contacts, int rank, const std::string& name, std::chrono::milliseconds timeout,
       std::chrono::milliseconds joining);
  // One that has no ranks yet, and refuses every call.
  Comm() : destroyed_(true) {}
  ~Comm();

  // The survivors' calls. They work after a failure.
  std::vector<int> failedRanks(bool quorum) const;
  std::shared_ptr<Comm> shrink(const std::vector<int>& excluded, bool revoke, const std::string& name,
                               std::chrono::milliseconds timeout) const;

  // Throws after destroy.
  gocclComm handle() const;

  // The failure that ended the communicator, which outlasts it. Being destroyed is not one.
  gocclResult status() const;
  std::exception_ptr failure() const;

  // The program's own abort lets the work behind unfinished CUDA calls go on, unless they had failed already.
  void abort();
  // Aborts because a call cannot go on. Work behind unfinished CUDA calls then never runs.
  void interrupt();

  // A failed CUDA call holds its stream. If the program has work behind the call, it must trap instead: nothing can
  // take that work back. If the program learns of the failure in time, the stream is released and the GPU stays usable.
  static constexpr uint64_t kAllCalls = UINT64_MAX;
  uint64_t cudaCalls() const;
  // Covers the first so many CUDA calls. Throws the failure if their streams have been released already.
  void trapOnFailure(uint64_t calls) const;
  // Call it when the program is about to be given the failure. It does nothing if there is none.
  void releaseStreams() const;

  // Whether TORCH_NCCL_BLOCKING_WAIT asks for every wait for a CUDA call to be on the host.
  bool blockingWait() const { return blockingWait_; }

  // Waits for unfinished calls, and throws if the ranks disagreed on the last ones.
  void destroy();

  // Whether this is a forked child's copy, which must be left alone.
  bool inherited() const { return forkDepth_ != forkDepth(); }

  std::atomic<int> cudaWorks{0};    // They have no outcome but the communicator's.
  std::atomic<int> cudaFutures{0};  // Of collectives under a blocking wait, until their callbacks have run.
  CopiedReceives copiedReceives;

 private:
  using Maker = std::function<gocclResult(const gocclConfig*)>;

  void join(const std::string& name, std::chrono::milliseconds timeout, const Maker& make);
  void remember(gocclResult result);

  gocclComm handle_ = 0;
  std::atomic<bool> destroyed_{false};
  std::atomic<gocclResult> lastStatus_{gocclSuccess};  // as it was destroyed
  std::string lastMessage_;                            // written before lastStatus_
  const bool blockingWait_ = c10d::getCvarBool({"TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT"}, false);
  const int forkDepth_ = forkDepth();
};

}  // namespace goccl
