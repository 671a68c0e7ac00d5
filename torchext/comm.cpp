#include "comm.h"

#include <algorithm>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "store.h"

namespace goccl {
namespace {

// Timeouts are capped at this, which keeps a deadline within the clock's range.
constexpr std::chrono::milliseconds kYear = std::chrono::hours(24 * 365);

// A failed asynchronous CUDA call holds its stream for this long, so that the program can learn of the failure by
// waiting on the host. After that the call traps, which faults the CUDA context.
constexpr double kUnwaitedHoldSeconds = 2;

// Returns the limit on joining. A timeout that the program chose applies to joining too, where zero means no limit.
// With torch's default timeout it returns 0, which lets the core choose.
double initTimeoutOf(std::chrono::milliseconds timeout) {
  if (timeout == kBackendDefaultTimeout) return 0;
  return seconds(timeout.count() > 0 ? std::min(timeout, kYear) : kYear);
}

}  // namespace

Comm::Comm(c10d::Store& store, int rank, int size, const std::string& name, std::chrono::milliseconds timeout) {
  StoreAdapter adapter(store);
  const gocclStore functions = adapter.functions();
  join(name, timeout, [&](const gocclConfig* config) {
    const gocclResult result = gocclCommInitWithStore(&handle_, &functions, rank, size, config);
    if (result == gocclSystemError) adapter.rethrow();
    return result;
  });
}

Comm::Comm(const Comm& parent, const std::vector<int>& ranks, const std::string& name,
           std::chrono::milliseconds timeout) {
  join(name, timeout, [&](const gocclConfig* config) {
    return gocclCommSubgroup(&handle_, parent.handle(), ranks.data(), static_cast<int>(ranks.size()), config);
  });
}

Comm::Comm(const std::string& address, const std::string& job, int rank, int size, std::chrono::milliseconds timeout) {
  gocclUniqueId id;
  check(gocclGetUniqueIdAt(&id, address.c_str(), job.c_str()));
  join(job, timeout, [&](const gocclConfig* config) { return gocclCommInit(&handle_, &id, rank, size, config); });
}

Comm::Comm(const std::vector<gocclContact>& contacts, int rank, const std::string& name,
           std::chrono::milliseconds timeout, std::chrono::milliseconds joining) {
  join(name, joining, [&](const gocclConfig* given) {
    gocclConfig config = *given;
    config.timeout = seconds(std::min(timeout, kYear));
    return gocclCommInitWithContacts(&handle_, contacts.data(), rank, static_cast<int>(contacts.size()), &config);
  });
}

std::vector<int> Comm::failedRanks(bool quorum) const {
  releaseStreams();
  int count = 0;
  check(gocclCommRank(handle(), nullptr, &count));
  std::vector<int> ranks(count);
  Interrupter interrupter;
  const auto list = quorum ? gocclCommFailedRanks : gocclCommFailedRanksWithoutQuorum;
  interrupter.check(list(handle(), ranks.data(), &count, interrupter.hook()));
  ranks.resize(count);
  return ranks;
}

std::shared_ptr<Comm> Comm::shrink(const std::vector<int>& excluded, bool revoke, const std::string& name,
                                   std::chrono::milliseconds timeout) const {
  if (revoke) {
    check(gocclCommCancelTraps(handle()));
    check(gocclCommRevoke(handle()));
  }
  auto child = std::make_shared<Comm>();
  child->join(name, timeout, [&](const gocclConfig* config) {
    return gocclCommShrink(&child->handle_, handle(), excluded.data(), static_cast<int>(excluded.size()), config);
  });
  child->destroyed_ = false;
  return child;
}

void Comm::join(const std::string& name, std::chrono::milliseconds timeout, const Initializer& make) {
  Interrupter interrupter;
  const gocclConfig config{
      sizeof config, name.c_str(), seconds(std::min(timeout, kYear)), interrupter.hook(), initTimeoutOf(timeout), 0, 0};
  const gocclResult result = make(&config);
  try {
    interrupter.check(result);
  } catch (const std::exception&) {
    if (result == gocclSuccess) gocclCommDestroy(handle_);
    throw;
  }
  if (!blockingWait_) check(gocclCommSetHoldTimeout(handle_, kUnwaitedHoldSeconds));
}

Comm::~Comm() {
  if (destroyed_ || inherited() || exiting()) return;
  // A destructor cannot report a failure, so the results are left to the core's log.
  gocclCommTrapOnFailure(handle_, kAllCalls);
  gocclCommDestroy(handle_);
}

gocclComm Comm::handle() const {
  if (destroyed_)
    fail(handle_ ? "this process group has been destroyed"
                 : "this process group has no ranks until it is reconfigured");
  return handle_;
}

gocclResult Comm::status() const {
  if (destroyed_) return lastStatus_;
  const gocclResult result = gocclCommError(handle_);
  return destroyed_ ? lastStatus_.load() : result;
}

std::exception_ptr Comm::failure() const {
  if (status() == gocclSuccess) return nullptr;
  return backendError(lastStatus_ != gocclSuccess ? lastMessage_.c_str() : gocclLastError());
}

void Comm::abort() {
  if (!destroyed_ && !inherited()) gocclCommCancelTraps(handle_);
  interrupt();
}

void Comm::interrupt() {
  if (!destroyed_ && !inherited()) gocclCommAbort(handle_);
}

uint64_t Comm::cudaCalls() const {
  uint64_t calls = 0;
  check(gocclCommCudaCalls(handle(), &calls));
  return calls;
}

void Comm::trapOnFailure(uint64_t calls) const {
  if (!destroyed_) {
    check(gocclCommTrapOnFailure(handle_, calls));
  } else if (const std::exception_ptr error = failure()) {
    std::rethrow_exception(error);
  }
}

void Comm::releaseStreams() const {
  if (!destroyed_ && !inherited()) gocclCommReleaseStreams(handle_);
}

void Comm::destroy() {
  if (inherited()) return;
  if (inSignalHandler()) {
    interrupt();  // Destroying would wait for the very call that this handler has paused.
    return;
  }
  const bool alreadyDestroyed = destroyed_.exchange(true);
  if (alreadyDestroyed) return;
  // Destroying releases the streams of failed calls, even if the program does not know of the failure, so make those
  // calls trap first. If the program does know, the streams have been released already and this does nothing.
  gocclCommTrapOnFailure(handle_, kAllCalls);
  // gocclCommDestroy does not return a failure that gocclCommError has reported. So ask first only if a Work is left
  // that needs the failure.
  if (cudaWorks > 0) recordFailure(gocclCommError(handle_));
  const gocclResult result = gocclCommDestroy(handle_);
  recordFailure(result);
  check(result);
}

void Comm::recordFailure(gocclResult result) {
  if (result == gocclSuccess || lastStatus_ != gocclSuccess) return;
  lastMessage_ = gocclLastError();
  lastStatus_ = result;
}

}  // namespace goccl
