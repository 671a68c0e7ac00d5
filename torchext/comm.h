#pragma once

#include <goccl.h>

#include <atomic>
#include <chrono>
#include <exception>
#include <functional>
#include <string>
#include <torch/csrc/distributed/c10d/Store.hpp>
#include <vector>

#include "process.h"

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

  void abort();

  // Waits for unfinished calls, and throws if the ranks disagreed on the last ones.
  void destroy();

  // Whether this is a forked child's copy, which must be left alone.
  bool inherited() const { return forkDepth_ != forkDepth(); }

  std::atomic<int> cudaWorks{0};  // They have no outcome but the communicator's.

 private:
  using Maker = std::function<gocclResult(const gocclConfig*)>;

  void join(const std::string& name, std::chrono::milliseconds timeout, const Maker& make);
  void remember(gocclResult result);

  gocclComm handle_ = 0;
  std::atomic<bool> destroyed_{false};
  std::atomic<gocclResult> lastStatus_{gocclSuccess};  // as it was destroyed
  std::string lastMessage_;                            // written before lastStatus_
  const int forkDepth_ = forkDepth();
};

}  // namespace goccl
