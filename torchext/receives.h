// The unfinished CUDA receives of a group whose data must still be copied from a staging tensor.
#pragma once

#include <atomic>
#include <map>
#include <mutex>
#include <torch/csrc/distributed/c10d/Work.hpp>
#include <utility>
#include <vector>

namespace goccl {

// A receive's peer and tag.
using Source = std::pair<int, int>;

// Holds receives by their source, and by their number among the group's CUDA calls. The methods are safe for concurrent
// use.
class CopiedReceives {
 public:
  bool empty() const { return count_ == 0; }

  // The caller keeps `work` alive until it has removed it.
  void add(Source source, uint64_t number, c10d::Work* work) {
    const std::lock_guard lock(mutex_);
    works_[{source, number}] = work;
    count_ = works_.size();
  }

  void remove(Source source, uint64_t number) {
    const std::lock_guard lock(mutex_);
    works_.erase({source, number});
    count_ = works_.size();
  }

  // Removes and returns the receives from `source` that have a lower number, oldest first.
  std::vector<c10::intrusive_ptr<c10d::Work>> takeBefore(Source source, uint64_t number) {
    std::vector<c10::intrusive_ptr<c10d::Work>> taken;
    const std::lock_guard lock(mutex_);
    const auto end = works_.lower_bound({source, number});
    for (auto next = works_.lower_bound({source, 0}); next != end; next = works_.erase(next)) {
      taken.push_back(c10::intrusive_ptr<c10d::Work>::reclaim_copy(next->second));
    }
    count_ = works_.size();
    return taken;
  }

 private:
  std::mutex mutex_;
  std::map<std::pair<Source, uint64_t>, c10d::Work*> works_;
  std::atomic<size_t> count_{0};
};

}  // namespace goccl
