// What the backend must know about the Python process around it: errors, signals, exit and fork.
#pragma once

#include <c10/util/FunctionRef.h>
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

// Runs Python's signal handlers if this is the main thread. It throws a KeyboardInterrupt that they raise. Any other
// exception is left to this thread's Interrupter, or thrown if there is none.
void runSignalHandlers();

// Whether this thread is in a handler that runSignalHandlers started, and so in the middle of a wait.
bool inSignalHandler();

// Polls something that cannot wake us: promptly at first, then less and less often. One thread at a time may use it.
class Poller {
 public:
  void pause() const;
  // Pauses, and runs the signal handlers.
  void sleep() const;

  // Returns the seconds since it was made, less any time for which the process was stopped. Call it at least once every
  // kSliceSeconds, since it takes a long gap for a stop.
  double elapsed() const;

 private:
  mutable Clock::time_point asked_ = Clock::now();
  mutable double elapsed_ = 0;
};

// Lets Python's signal handlers run during a blocking call. A KeyboardInterrupt stops the call. Any other exception is
// kept until the call has finished, as with Gloo, so that the ranks stay in step and the program can still save a
// checkpoint. If Interrupters nest, the outermost one keeps the exception.
class Interrupter {
 public:
  Interrupter();
  Interrupter(const Interrupter&) = delete;
  ~Interrupter();

  // Returns the gocclInterrupt for a call of the C API. This thread must have an Interrupter during that call.
  static gocclInterrupt hook() { return {ask, nullptr}; }

  // Throws what a signal handler raised during the call or, failing that, the call's own error.
  void check(gocclResult result) const;

 private:
  friend void runSignalHandlers();

  static int ask(void*) noexcept;

  std::exception_ptr raised_;  // Set only in the outermost.
  bool stopped_ = false;       // Whether raised_ is a KeyboardInterrupt.
};

// Runs `calls` under an Interrupter.
void postponingSignals(c10::function_ref<void()> calls);

// From the interpreter's exit on, our threads stay out of Python and nothing waits for a peer. A daemon thread that
// returns from a call after Python has gone waits for the end of the process.
void markExiting();
bool exiting();

// Differs between a process and its forked child.
int forkDepth();

}  // namespace goccl
