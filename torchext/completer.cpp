// A job goes through these states:
//
//   queued   until the job before it in its queue has ended
//   awaited  a worker thread blocks on it. Only a few jobs are awaited at once, since each takes a thread
//   polled   one thread, the poller, checks all the jobs that have no worker
//   ended    until a worker runs its `then`
//
// Only the poller's sweep looks at every job, and it gets a bounded share of a core.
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

// A job that cannot be awaited counts as ended, or it would hold up its queue for ever.
bool hasEnded(const Job& job, double limit) {
  try {
    return job.await(limit);
  } catch (const std::exception& error) {
    warnOf(error);
    return true;
  }
}

// Moves the jobs that have ended, starting at the oldest. It stops after `maxUnfinished` jobs that have not.
void collectOldest(Jobs& pending, Jobs& ended, size_t maxUnfinished) {
  for (auto next = pending.begin(); next != pending.end() && maxUnfinished > 0 && !exiting();) {
    const auto job = next++;
    if (hasEnded(*job, 0)) {
      ended.splice(ended.end(), pending, job);
    } else {
      --maxUnfinished;
    }
  }
}

// Does what collectOldest does, but starts at the newest job.
void collectNewest(Jobs& pending, Jobs& ended, size_t maxUnfinished) {
  for (auto asked = pending.end(); asked != pending.begin() && maxUnfinished > 0 && !exiting();) {
    const auto job = std::prev(asked);
    if (hasEnded(*job, 0)) {
      ended.splice(ended.end(), pending, job);
    } else {
      asked = job;
      --maxUnfinished;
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
    if (const void* queue = added.front().queue) {
      const auto [entry, isFirst] = queues_.try_emplace(queue);
      if (!isFirst) {
        entry->second.splice(entry->second.end(), added);
        return;
      }
    }
    schedule(added);
    assignThreads();
  }

  void stop() {
    std::unique_lock lock(mutex_);
    wakeWorker_.notify_all();
    wakePoller_.notify_all();
    threadExited_.wait_for(lock, kIdleLimit, [&] { return workers_ == 0 && !polling_; });
  }

 private:
  static constexpr std::chrono::seconds kIdleLimit{1};
  static constexpr int kMaxAwaitedInQueues = 16, kMaxAwaitedAlone = 8;

  // With this many threads in a `then`, another is started only when none has come back for kStallSeconds. They are
  // usually just queueing for the GIL, but they may also be waiting for the very futures that are left.
  static constexpr int kMaxFinishing = 8;
  static constexpr double kStallSeconds = 0.01;

  // Calls mostly end in the order in which they started, or in the reverse order. So between sweeps the poller checks
  // only this many unfinished jobs at each end of its list.
  static constexpr size_t kJobsAtEachEnd = 8;
  // After a sweep, the next one waits for this many times as long as that one took.
  static constexpr int kRestPerSweep = 8;

  // Returns the counter that applies to a job. Jobs in queues and jobs outside them have separate limits.
  int& awaitedCount(const Job& job) { return job.queue ? awaitedInQueues_ : awaitedAlone_; }

  // Takes the first of `jobs` for a worker to await or, if too many are awaited already, for the poller.
  void schedule(Jobs& jobs) {
    const Job& job = jobs.front();
    if (awaitedCount(job) >= (job.queue ? kMaxAwaitedInQueues : kMaxAwaitedAlone)) {
      startPolling(jobs, Clock::now());
      return;
    }
    ++awaitedCount(job);
    toAwait_.splice(toAwait_.end(), jobs, jobs.begin());
  }

  // Gives the poller the first of `jobs`, which has been waited for since `since`.
  void startPolling(Jobs& jobs, Clock::time_point since) {
    polled_.splice(polled_.end(), jobs, jobs.begin());
    lastEvent_ = std::max(lastEvent_, since);
    wakePoller_.notify_one();
  }

  // Schedules the next job of a queue whose first job has ended.
  void advanceQueue(const void* queue) {
    if (!queue) return;
    const auto entry = queues_.find(queue);
    if (entry->second.empty()) {
      queues_.erase(entry);
    } else {
      schedule(entry->second);
    }
  }

  bool hasWork() const { return !toAwait_.empty() || !ended_.empty(); }
  bool isShortOfWorkers() const { return hasWork() && idle_ == 0; }

  // Wakes or starts a thread for the next job. That thread then does the same for the job after it.
  void assignThreads() {
    if (exiting()) return;
    if (hasWork() && idle_ > 0) wakeWorker_.notify_one();
    if (isShortOfWorkers() && finishing_ < kMaxFinishing) startWorker();
    if (isShortOfWorkers()) wakePoller_.notify_one();
    if (!polling_ && (!polled_.empty() || isShortOfWorkers())) {
      std::thread([this] { poll(); }).detach();
      polling_ = true;
    }
  }

  void startWorker() {
    std::thread([this] { runWorker(); }).detach();
    ++workers_;
    ++idle_;
  }

  // This is assignThreads for the completer's own threads. It also starts a worker if all have stalled. Failing to
  // start a thread is harmless here, since the caller comes back for the remaining jobs.
  void tryAssignThreads() noexcept {
    try {
      const bool stalled = seconds(Clock::now() - lastProgress_) > kStallSeconds;
      if (isShortOfWorkers() && stalled && !exiting()) {
        lastProgress_ = Clock::now();
        startWorker();
      }
      assignThreads();
    } catch (const std::system_error&) {
      // The jobs stay queued.
    }
  }

  void runWorker() {
    c10::setThreadName("goccl-futures");
    std::unique_lock lock(mutex_);
    while (wakeWorker_.wait_for(lock, kIdleLimit, [&] { return exiting() || hasWork(); }) && !exiting()) {
      --idle_;
      lastProgress_ = Clock::now();
      Jobs mine;
      if (toAwait_.empty()) {
        mine.splice(mine.end(), ended_, ended_.begin());
      } else {
        mine.splice(mine.end(), toAwait_, toAwait_.begin());
        awaitJob(mine, lock);
      }
      if (!mine.empty()) finish(mine, lock);
      ++idle_;
    }
    --idle_;
    --workers_;
    threadExited_.notify_all();
  }

  // Waits for the one job in `mine`, and leaves it there only if it has ended.
  void awaitJob(Jobs& mine, std::unique_lock<std::mutex>& lock) {
    const Job& job = mine.front();
    tryAssignThreads();
    lock.unlock();
    const auto start = Clock::now();
    bool ended = false;
    do {
      ended = hasEnded(job, kSliceSeconds);
    } while (!ended && job.queue && !exiting());
    lock.lock();

    --awaitedCount(job);
    if (ended && !exiting()) {
      advanceQueue(job.queue);
      return;
    }
    startPolling(mine, start);
    tryAssignThreads();
  }

  void finish(Jobs& mine, std::unique_lock<std::mutex>& lock) {
    ++finishing_;
    tryAssignThreads();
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

  // The poller's loop finds the polled jobs that have ended. Its pause is a sixteenth of the time since the last event,
  // so it adds little to a job's latency. It also starts a worker when all have stalled.
  void poll() {
    c10::setThreadName("goccl-futures");
    Clock::time_point nextSweep;
    std::unique_lock lock(mutex_);
    while ((!polled_.empty() || isShortOfWorkers()) && !exiting()) {
      const double longest = isShortOfWorkers() ? kStallSeconds : kSliceSeconds;
      const double pause = std::clamp(seconds(Clock::now() - lastEvent_) / 16, 100e-6, longest);
      wakePoller_.wait_for(lock, std::chrono::duration<double>(pause));

      Jobs pending, ended;
      pending.swap(polled_);
      lock.unlock();
      const auto start = Clock::now();
      if (start >= nextSweep) {
        collectOldest(pending, ended, pending.size());
        const Clock::duration took = Clock::now() - start;
        nextSweep = start + took + std::min<Clock::duration>(kRestPerSweep * took, kIdleLimit);
      } else {
        collectOldest(pending, ended, kJobsAtEachEnd);
        collectNewest(pending, ended, kJobsAtEachEnd);
      }
      lock.lock();

      polled_.splice(polled_.begin(), pending);
      if (!ended.empty()) lastEvent_ = Clock::now();  // More may be on their way.
      for (const Job& job : ended) advanceQueue(job.queue);
      ended_.splice(ended_.end(), ended);
      tryAssignThreads();
    }
    polling_ = false;
    threadExited_.notify_all();
  }

  const int forkDepth_ = forkDepth();

  std::mutex mutex_;  // Guards the rest.
  std::condition_variable wakeWorker_, wakePoller_, threadExited_;
  std::unordered_map<const void*, Jobs> queues_;  // Has an entry for each queue whose first job has not ended.
  Jobs toAwait_, polled_, ended_;
  int awaitedInQueues_ = 0, awaitedAlone_ = 0;  // They count those in toAwait_ too.
  int workers_ = 0;
  int idle_ = 0, finishing_ = 0;  // Workers that have no job, and that are in a job's `then`.
  bool polling_ = false;
  Clock::time_point lastEvent_;     // When a job last began to be polled, or a polled one ended.
  Clock::time_point lastProgress_;  // When a worker last took a job.
};

}  // namespace

void watch(Job job) { Completer::instance().add(std::move(job)); }

void stopWatching() { Completer::instance().stop(); }

}  // namespace goccl
