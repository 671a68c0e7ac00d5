// A job goes through these states:
//
//   behind    in its lane, until the job before it has ended
//   attended  a thread waits for it. Only a few jobs are, since each takes a thread
//   parked    one thread polls all of these
//   ended     until a thread runs its `then`
//
// No step looks at all the jobs but the poller's sweep, and that gets a bounded share of a core.
#include "completer.h"

#include <c10/util/Exception.h>
#include <c10/util/thread_name.h>

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <list>
#include <mutex>
#include <thread>
#include <unordered_map>

#include "process.h"

namespace goccl {
namespace {

// Under the lock jobs are only spliced, never destroyed: freeing a tensor may take the GIL, whose holder may want the
// lock.
using Jobs = std::list<Job>;

void warnOf(const std::exception& error) {
  TORCH_WARN("goccl: could not complete an asynchronous call: ", error.what());
}

// A job that cannot be awaited counts as ended, or it would hold up its lane for ever.
bool hasEnded(const Job& job, double limit) {
  try {
    return job.await(limit);
  } catch (const std::exception& error) {
    warnOf(error);
    return true;
  }
}

// Moves jobs that have ended, starting at the oldest, until it has met `patience` that have not.
void collectOldest(Jobs& pending, Jobs& ended, size_t patience) {
  for (auto next = pending.begin(); next != pending.end() && patience > 0 && !exiting();) {
    const auto job = next++;
    if (hasEnded(*job, 0)) {
      ended.splice(ended.end(), pending, job);
    } else {
      --patience;
    }
  }
}

// The same, starting at the newest.
void collectNewest(Jobs& pending, Jobs& ended, size_t patience) {
  for (auto asked = pending.end(); asked != pending.begin() && patience > 0 && !exiting();) {
    const auto job = std::prev(asked);
    if (hasEnded(*job, 0)) {
      ended.splice(ended.end(), pending, job);
    } else {
      asked = job;
      --patience;
    }
  }
}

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
    Jobs added;
    added.push_back(std::move(job));
    const std::lock_guard lock(mutex_);
    if (const void* lane = added.front().lane) {
      const auto [entry, isFirst] = behind_.try_emplace(lane);
      if (!isFirst) return entry->second.splice(entry->second.end(), added);
    }
    admit(added);
    staff();
  }

  void stop() {
    std::unique_lock lock(mutex_);
    wakeWorker_.notify_all();
    wakePoller_.notify_all();
    left_.wait_for(lock, kLinger, [&] { return workers_ == 0 && !polling_; });
  }

 private:
  static constexpr std::chrono::seconds kLinger{1};
  static constexpr int kMostAttendedInLanes = 16, kMostAttendedAlone = 8;

  // With this many threads in a `then`, another is started only when none has come back for kStallSeconds. They are
  // usually just queueing for the GIL, but they may also be waiting for the very futures that are left.
  static constexpr int kMostFinishing = 8;
  static constexpr double kStallSeconds = 0.01;

  // Calls mostly end in their order or in the reverse. So between sweeps, the poller asks this many at each end.
  static constexpr size_t kEdge = 8;
  // It rests for this many times as long as a sweep took.
  static constexpr int kRestPerSweep = 8;

  int& attendedLike(const Job& job) { return job.lane ? attendedInLanes_ : attendedAlone_; }

  // Takes the first of `jobs`, whose turn has come.
  void admit(Jobs& jobs) {
    const Job& job = jobs.front();
    if (attendedLike(job) >= (job.lane ? kMostAttendedInLanes : kMostAttendedAlone)) return park(jobs, Clock::now());
    ++attendedLike(job);
    toAttend_.splice(toAttend_.end(), jobs, jobs.begin());
  }

  // Takes the first of `jobs`, which has been waited for since `since`.
  void park(Jobs& jobs, Clock::time_point since) {
    parked_.splice(parked_.end(), jobs, jobs.begin());
    lastNews_ = std::max(lastNews_, since);
    wakePoller_.notify_one();
  }

  // Admits the job behind one that has ended.
  void advanceLane(const void* lane) {
    if (!lane) return;
    const auto entry = behind_.find(lane);
    if (entry->second.empty()) {
      behind_.erase(entry);
    } else {
      admit(entry->second);
    }
  }

  bool hasWork() const { return !toAttend_.empty() || !ended_.empty(); }
  bool isShortOfWorkers() const { return hasWork() && idle_ == 0; }

  // Sees that a thread is on its way to the next job. That thread does the same for the one after.
  void staff() {
    if (exiting()) return;
    if (hasWork() && idle_ > 0) wakeWorker_.notify_one();
    if (isShortOfWorkers() && finishing_ < kMostFinishing) startWorker();
    if (isShortOfWorkers()) wakePoller_.notify_one();
    if (!polling_ && (!parked_.empty() || isShortOfWorkers())) {
      std::thread([this] { poll(); }).detach();
      polling_ = true;
    }
  }

  void startWorker() {
    std::thread([this] { serve(); }).detach();
    ++workers_;
    ++idle_;
  }

  // For our own threads, which come back for the rest if no other can be started.
  void tryStaff() noexcept {
    try {
      const bool stalled = seconds(Clock::now() - lastProgress_) > kStallSeconds;
      if (isShortOfWorkers() && stalled && !exiting()) {
        lastProgress_ = Clock::now();
        startWorker();
      }
      staff();
    } catch (const std::system_error&) {
      // The jobs stay queued.
    }
  }

  void serve() {
    c10::setThreadName("goccl-futures");
    std::unique_lock lock(mutex_);
    while (wakeWorker_.wait_for(lock, kLinger, [&] { return exiting() || hasWork(); }) && !exiting()) {
      --idle_;
      lastProgress_ = Clock::now();
      Jobs mine;
      if (toAttend_.empty()) {
        mine.splice(mine.end(), ended_, ended_.begin());
      } else {
        mine.splice(mine.end(), toAttend_, toAttend_.begin());
        attend(mine, lock);
      }
      if (!mine.empty()) finish(mine, lock);
      ++idle_;
    }
    --idle_;
    --workers_;
    left_.notify_all();
  }

  // Waits for the one job in `mine`, and leaves it there only if it has ended.
  void attend(Jobs& mine, std::unique_lock<std::mutex>& lock) {
    const Job& job = mine.front();
    tryStaff();
    lock.unlock();
    const auto start = Clock::now();
    bool ended = false;
    do {
      ended = hasEnded(job, kSliceSeconds);
    } while (!ended && job.lane && !exiting());
    lock.lock();

    --attendedLike(job);
    if (ended && !exiting()) return advanceLane(job.lane);
    park(mine, start);
    tryStaff();
  }

  void finish(Jobs& mine, std::unique_lock<std::mutex>& lock) {
    ++finishing_;
    tryStaff();
    lock.unlock();
    try {
      mine.front().then();
    } catch (const std::exception& error) {
      warnOf(error);
    }
    mine.clear();
    lock.lock();
    --finishing_;
  }

  // Finds the parked jobs that have ended, late by a small part of the time since the last news. It also starts the
  // workers that a stall calls for.
  void poll() {
    c10::setThreadName("goccl-futures");
    Clock::time_point nextSweep;
    std::unique_lock lock(mutex_);
    while ((!parked_.empty() || isShortOfWorkers()) && !exiting()) {
      const double longest = isShortOfWorkers() ? kStallSeconds : kSliceSeconds;
      const double pause = std::clamp(seconds(Clock::now() - lastNews_) / 16, 100e-6, longest);
      wakePoller_.wait_for(lock, std::chrono::duration<double>(pause));

      Jobs pending, ended;
      pending.swap(parked_);
      lock.unlock();
      const auto start = Clock::now();
      if (start >= nextSweep) {
        collectOldest(pending, ended, pending.size());
        const Clock::duration took = Clock::now() - start;
        nextSweep = start + took + std::min<Clock::duration>(kRestPerSweep * took, kLinger);
      } else {
        collectOldest(pending, ended, kEdge);
        collectNewest(pending, ended, kEdge);
      }
      lock.lock();

      parked_.splice(parked_.begin(), pending);
      if (!ended.empty()) lastNews_ = Clock::now();  // More may be on their way.
      for (const Job& job : ended) advanceLane(job.lane);
      ended_.splice(ended_.end(), ended);
      tryStaff();
    }
    polling_ = false;
    left_.notify_all();
  }

  const int forkDepth_ = forkDepth();

  std::mutex mutex_;  // Guards the rest.
  std::condition_variable wakeWorker_, wakePoller_, left_;
  std::unordered_map<const void*, Jobs> behind_;  // Has an entry for each lane whose first job has not ended.
  Jobs toAttend_, parked_, ended_;
  int attendedInLanes_ = 0, attendedAlone_ = 0;  // They count those in toAttend_ too.
  int workers_ = 0;
  int idle_ = 0, finishing_ = 0;  // Workers that have no job, and that are in a job's `then`.
  bool polling_ = false;
  Clock::time_point lastNews_;      // When a job was last parked, or a parked one ended.
  Clock::time_point lastProgress_;  // When a worker last took a job.
};

}  // namespace

void watch(Job job) { Completer::instance().add(std::move(job)); }

void stopWatching() { Completer::instance().stop(); }

}  // namespace goccl
