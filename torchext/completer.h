// Threads that wait for started calls when no caller does: to complete futures, and to release dropped work.
#pragma once

#include <functional>

namespace goccl {

struct Job {
  // Jobs of one lane are awaited one at a time and in order, so they share a thread. A job with no lane may take
  // for ever, as a message can, so it has a thread only at first. Jobs without a thread are polled.
  const void* lane;
  // Waits for at most the given seconds, and says whether the calls have ended.
  std::function<bool(double)> await;
  // Runs after that, and may block: the lane has moved to another thread.
  std::function<void()> then;
};

// Threads start as they are needed, and end when idle. After markExiting, a job is kept forever and never run.
void watch(Job job);

// Gives the threads a moment to leave Python. Call it after markExiting, without the GIL.
void stopWatching();

}  // namespace goccl
