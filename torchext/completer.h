// Threads that wait for started calls when no caller does: to complete futures, and to release dropped work.
#pragma once

#include <functional>

namespace goccl {

struct Job {
  // Jobs with the same key here are awaited one at a time and in order, so they share a thread. A job whose key is null
  // may take for ever, as a receive can, so it has a thread only at first. Jobs without a thread are polled.
  const void* queue;
  // Waits for at most the given seconds, and says whether the calls have ended.
  std::function<bool(double)> await;
  // Runs once the calls have ended. It may block, since by then another thread awaits the queue's next job.
  std::function<void()> then;
};

// Awaits and completes a job in the background. Threads start as they are needed, and end when idle. After markExiting,
// a job is kept for ever and never run.
void watch(Job job);

// Gives the threads a moment to leave Python. Call it after markExiting, without the GIL.
void stopWatching();

}  // namespace goccl
