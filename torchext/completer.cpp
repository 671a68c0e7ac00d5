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
    if (!queue_.back().lane && attended_ >= kMostAttended) return park(queue_, std::prev(queue_.end()), Clock::now());
    attended_ += !queue_.back().lane;
    staff();
  }

  void stop() {
    std::unique_lock lock(mutex_);
    wake_.notify_all();
    parking_.notify_all();
    left_.wait_for(lock, kLinger, [&] { return threads_ == 0; });
  }

 private:
  static constexpr std::chrono::seconds kLinger{1};
  static constexpr int kMostAttended = 8;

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
    if (job.lane) busy_.insert(job.lane);
    tryStaff();
    lock.unlock();

    const auto start = Clock::now();
    bool ended = false;
    do {
      ended = job.await(kSliceSeconds);
    } while (!ended && job.lane && !exiting());

    lock.lock();
    busy_.erase(job.lane);
    attended_ -= !job.lane;
    if (exiting()) return queue_.splice(queue_.end(), mine);
    if (!ended) return park(mine, mine.begin(), start);
    tryStaff();
    lock.unlock();
    job.then();
    mine.clear();
    lock.lock();
  }

  void park(std::list<Job>& from, std::list<Job>::iterator job, Clock::time_point since) {
    parked_.splice(parked_.end(), from, job);
    youngest_ = std::max(youngest_, since);
    if (polling_) return parking_.notify_one();
    std::thread([this] { poll(); }).detach();
    polling_ = true;
    ++threads_;
  }

  // Returns parked jobs to the queue once they have ended. It is late by a small part of the youngest one's age.
  void poll() {
    c10::setThreadName("goccl-futures");
    std::unique_lock lock(mutex_);
    while (!parked_.empty() && !exiting()) {
      const double pause = std::clamp(seconds(Clock::now() - youngest_) / 16, 100e-6, kSliceSeconds);
      parking_.wait_for(lock, std::chrono::duration<double>(pause));
      std::list<Job> pending, ended;
      pending.swap(parked_);
      lock.unlock();
      for (auto job = pending.begin(); job != pending.end() && !exiting();) {
        if (const auto asked = job++; asked->await(0)) ended.splice(ended.end(), pending, asked);
      }
      lock.lock();
      if (!ended.empty()) youngest_ = Clock::now();  // More may be on their way.
      attended_ += static_cast<int>(ended.size());
      parked_.splice(parked_.begin(), pending);
      queue_.splice(queue_.end(), ended);
      tryStaff();
    }
    polling_ = false;
    --threads_;
    left_.notify_all();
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
  std::condition_variable wake_, parking_, left_;
  std::list<Job> queue_, parked_;
  Clock::time_point youngest_;
  bool polling_ = false;
  int attended_ = 0;                      // Jobs with no lane that are not parked.
  std::unordered_set<const void*> busy_;  // Lanes on which a thread waits.
  int threads_ = 0, idle_ = 0;
};

}  // namespace

void watch(Job job) { Completer::instance().add(std::move(job)); }

void stopWatching() { Completer::instance().stop(); }

}  // namespace goccl
