// What the backend must know about the Python process around it: errors, signals, exit and fork.
#pragma once

#include <c10/util/StringUtil.h>
#include <goccl.h>

#include <chrono>
#include <exception>
#include <string>

namespace goccl {

using Clock = std::chrono::steady_clock;

// How long a wait may last before it looks for Ctrl-C, or for the interpreter's exit.
constexpr double kSliceSeconds = 0.1;

inline double seconds(std::chrono::duration<double> duration) { return duration.count(); }

// A torch.distributed.DistBackendError.
std::exception_ptr backendError(const std::string& message);

// The error for a result of the C API on this thread, or null for success.
std::exception_ptr errorOf(gocclResult result);

inline void check(gocclResult result) {
  if (result != gocclSuccess) std::rethrow_exception(errorOf(result));
}

template <class... Parts>
[[noreturn]] void fail(const Parts&... parts) {
  std::rethrow_exception(backendError(c10::str("goccl: ", parts...)));
}

// Runs Python's signal handlers if this is the main thread, and throws what they raise.
void runSignalHandlers();

// Whether this thread is in a handler that runSignalHandlers started, and so in the middle of a wait.
bool inSignalHandler();

// Polls something that cannot wake us: promptly at first, then less and less often.
class Poller {
 public:
  void sleep() const;
  double elapsed() const { return seconds(Clock::now() - start_); }

 private:
  Clock::time_point start_ = Clock::now();
};

// Lets Ctrl-C stop a blocking call of the C API.
class Interrupter {
 public:
  gocclInterrupt hook() { return {ask, this}; }

  // Throws what a signal handler raised, or else the call's own error.
  void check(gocclResult result) const;

 private:
  static int ask(void* self) noexcept;

  std::exception_ptr raised_;
};

// From the interpreter's exit on, our threads stay out of Python and nothing waits for a peer.
void markExiting();
bool exiting();

// Differs between a process and its forked child.
int forkDepth();

}  // namespace goccl
