#include "completer.h"

#include <c10/util/Exception.h>
#include <c10/util/thread_name.h>

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <list>
#include <mutex>
#include <thread>
#include <unordered_set>

#include "process.h"

namespace goccl {
namespace {

class Completer {
 public:
  // Never freed: its jobs own memory that the core may write until the process ends. A forked child gets its own.
  static Completer& instance() {
    static std::atomic<Completer*> current{new Completer};
    Completer* seen = current;
    if (seen->forkDepth_ != forkDepth()) current.compare_exchange_strong(seen, new Completer);
    return *current;
  }

  void add(Job job) {
    const std::lock_guard lock(mutex_);
    queue_.push_back(std::move(job));
    staff();
  }

  void stop() {
    std::unique_lock lock(mutex_);
    wake_.notify_all();
    left_.wait_for(lock, kLinger, [&] { return threads_ == 0; });
  }

 private:
  static constexpr std::chrono::seconds kLinger{1};

  std::list<Job>::iterator next() {
    return std::find_if(queue_.begin(), queue_.end(), [&](const Job& job) { return !busy_.contains(job.lane); });
  }

  // Sees that a thread is on its way to the next job that can start. That thread does the same for the one after.
  void staff() {
    if (exiting() || next() == queue_.end()) return;
    if (idle_ > 0) return wake_.notify_one();
    std::thread([this] { serve(); }).detach();
    ++threads_;
    ++idle_;
  }

  void serve() {
    c10::setThreadName("goccl-futures");
    std::unique_lock lock(mutex_);
    while (wake_.wait_for(lock, kLinger, [&] { return exiting() || next() != queue_.end(); }) && !exiting()) {
      --idle_;
      try {
        runNext(lock);
      } catch (const std::exception& error) {
        TORCH_WARN("goccl: could not complete an asynchronous call: ", error.what());
        if (!lock.owns_lock()) lock.lock();
      }
      ++idle_;
    }
    --idle_;
    --threads_;
    left_.notify_all();
  }

  void runNext(std::unique_lock<std::mutex>& lock) {
    // Jobs are only spliced under the lock: freeing a tensor may take the GIL, whose holder may want the lock.
    std::list<Job> mine;
    mine.splice(mine.end(), queue_, next());
    Job& job = mine.front();
    busy_.insert(job.lane);
    tryStaff();
    lock.unlock();

    bool ended = false;
    do {
      ended = job.await(kSliceSeconds);
    } while (!ended && !job.yields && !exiting());

    lock.lock();
    busy_.erase(job.lane);
    if (!ended || exiting()) return queue_.splice(queue_.end(), mine);
    tryStaff();
    lock.unlock();
    job.then();
    mine.clear();
    lock.lock();
  }

  void tryStaff() noexcept {
    try {
      staff();
    } catch (const std::system_error&) {
      // No thread to be had: this one comes back for the rest.
    }
  }

  const int forkDepth_ = forkDepth();

  std::mutex mutex_;  // Guards the rest.
  std::condition_variable wake_, left_;
  std::list<Job> queue_;
  std::unordered_set<const void*> busy_;  // Lanes on which a thread waits.
  int threads_ = 0, idle_ = 0;
};

}  // namespace

void watch(Job job) { Completer::instance().add(std::move(job)); }

void stopWatching() { Completer::instance().stop(); }

}  // namespace goccl
