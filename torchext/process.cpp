#include "process.h"

#include <c10/util/Exception.h>
#include <pthread.h>
#include <pybind11/pybind11.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <thread>

namespace goccl {
namespace {

std::atomic<bool> isExiting{false};
thread_local bool handlingSignal = false;

}  // namespace

std::exception_ptr backendError(const std::string& message) {
  return std::make_exception_ptr(c10::DistBackendError(message));
}

std::exception_ptr errorOf(gocclResult result) {
  return result == gocclSuccess ? nullptr : backendError(gocclLastError());
}

void runSignalHandlers() {
  if (syscall(SYS_gettid) != getpid() || !Py_IsInitialized()) return;
  pybind11::gil_scoped_acquire gil;
  const bool outer = std::exchange(handlingSignal, true);
  const int status = PyErr_CheckSignals();
  handlingSignal = outer;
  if (status != 0) throw pybind11::error_already_set();
}

bool inSignalHandler() { return handlingSignal; }

void Poller::sleep() const {
  std::this_thread::sleep_for(std::chrono::duration<double>(std::clamp(elapsed() / 16, 50e-6, kSliceSeconds / 2)));
  runSignalHandlers();
}

int Interrupter::ask(void* self) noexcept {
  auto& interrupter = *static_cast<Interrupter*>(self);
  try {
    if (!interrupter.raised_) runSignalHandlers();
  } catch (const std::exception&) {
    interrupter.raised_ = std::current_exception();
  }
  return interrupter.raised_ != nullptr;
}

void Interrupter::check(gocclResult result) const {
  if (raised_) std::rethrow_exception(raised_);
  goccl::check(result);
}

void markExiting() { isExiting = true; }
bool exiting() { return isExiting; }

int forkDepth() {
  static int depth = 0;  // Changes only in a new child, which has one thread.
  [[maybe_unused]] static const int registered = pthread_atfork(nullptr, nullptr, [] { ++depth; });
  return depth;
}

}  // namespace goccl
