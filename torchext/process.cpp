#include "process.h"

#include <c10/util/Exception.h>
#include <pthread.h>
#include <pybind11/pybind11.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <thread>

namespace goccl {
namespace {

std::atomic<bool> isExiting{false};
thread_local bool handlingSignal = false;
thread_local Interrupter* outermost = nullptr;

// A longer gap between two calls of Poller::elapsed means that the process was stopped.
constexpr double kLongestGapSeconds = 5 * kSliceSeconds;

bool isMainThread() { return syscall(SYS_gettid) == getpid(); }

bool pythonIsFinalizing() {
#if PY_VERSION_HEX >= 0x030D0000
  return Py_IsFinalizing();
#else
  return _Py_IsFinalizing();
#endif
}

// Before 3.14, Python ends a thread that asks for the GIL during its exit, with pthread_exit. torch's bindings ask in a
// destructor, out of which no thread may unwind, so C++ calls std::terminate and the process would abort. This handler
// does what Python 3.14 does: the thread sleeps, and the process ends with its own status.
void keepDaemonThreadsFromAborting() {
  static std::terminate_handler previous;
  previous = std::set_terminate([] {
    while (pythonIsFinalizing() && !isMainThread()) pause();
    if (previous) previous();
    std::abort();
  });
}

}  // namespace

std::exception_ptr backendError(const std::string& message) {
  return std::make_exception_ptr(c10::DistBackendError(message));
}

std::exception_ptr errorOf(gocclResult result) {
  return result == gocclSuccess ? nullptr : backendError(gocclLastError());
}

void runSignalHandlers() {
  if (!isMainThread() || !Py_IsInitialized()) return;
  pybind11::gil_scoped_acquire gil;
  Interrupter* const paused = std::exchange(outermost, nullptr);  // A handler's calls get an Interrupter of their own.
  const bool wasHandling = std::exchange(handlingSignal, true);
  const int status = PyErr_CheckSignals();
  handlingSignal = wasHandling;
  outermost = paused;
  if (status == 0) return;

  const bool stops = PyErr_ExceptionMatches(PyExc_KeyboardInterrupt);
  const std::exception_ptr raised = std::make_exception_ptr(pybind11::error_already_set());
  if (paused && (stops || !paused->raised_)) {
    paused->raised_ = raised;
    paused->stopped_ = stops;
  }
  if (stops || !paused) std::rethrow_exception(raised);
}

bool inSignalHandler() { return handlingSignal; }

void Poller::pause() const {
  std::this_thread::sleep_for(std::chrono::duration<double>(std::clamp(elapsed() / 16, 50e-6, kSliceSeconds / 2)));
}

void Poller::sleep() const {
  pause();
  runSignalHandlers();
}

double Poller::elapsed() const {
  const Clock::time_point now = Clock::now();
  const double gap = seconds(now - asked_);
  asked_ = now;
  elapsed_ += gap > kLongestGapSeconds ? kSliceSeconds : gap;
  return elapsed_;
}

Interrupter::Interrupter() {
  if (!outermost) outermost = this;
}

Interrupter::~Interrupter() {
  if (outermost == this) outermost = nullptr;
}

int Interrupter::ask(void*) noexcept {
  if (!outermost) return 0;
  try {
    if (!outermost->stopped_) runSignalHandlers();
  } catch (const std::exception&) {
    // runSignalHandlers has stored it.
  }
  return outermost->stopped_;
}

void Interrupter::check(gocclResult result) const {
  if (raised_) std::rethrow_exception(raised_);
  goccl::check(result);
}

void postponingSignals(c10::function_ref<void()> calls) {
  Interrupter interrupter;
  try {
    calls();
  } catch (const std::exception&) {
    interrupter.check(gocclSuccess);  // A handler's exception takes priority over that of the calls.
    throw;
  }
  interrupter.check(gocclSuccess);
}

void markExiting() {
  const bool already = isExiting.exchange(true);
  if (!already) keepDaemonThreadsFromAborting();
}

bool exiting() { return isExiting; }

int forkDepth() {
  static int depth = 0;  // Changes only in a new child, which has one thread.
  [[maybe_unused]] static const int registered = pthread_atfork(nullptr, nullptr, [] { ++depth; });
  return depth;
}

}  // namespace goccl
