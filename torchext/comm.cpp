#include "comm.h"

#include <algorithm>
#include <cstring>
#include <future>
#include <mutex>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <unordered_set>

namespace goccl {
namespace {

// A store can outlive a job that is restarted, or a group that is made again, so no fixed key can be trusted to hold
// a live id. Instead a rank draws a new ticket, and rank 0 answers only tickets that have been drawn.
const std::string kDrawn = "goccl/v1/drawn";
const std::string kAnswered = "goccl/v1/answered";
std::string answerKey(int64_t ticket) { return "goccl/v1/id/" + std::to_string(ticket); }

void answerTickets(c10d::Store& store, const gocclUniqueId& id, const std::shared_future<void>& stop) {
  const std::vector<uint8_t> answer(std::begin(id.bytes), std::end(id.bytes));
  const Poller poller;
  int64_t answered = store.add(kAnswered, 0);
  std::chrono::duration<double> pause{};
  do {
    const int64_t drawn = store.add(kDrawn, 0);
    for (int64_t ticket = answered + 1; ticket <= drawn; ++ticket) store.set(answerKey(ticket), answer);
    if (drawn > answered) answered = store.add(kAnswered, drawn - answered);
    pause = std::chrono::duration<double>(std::clamp(poller.elapsed() / 16, 100e-6, 10e-3));
  } while (stop.wait_for(pause) != std::future_status::ready);
}

// A rank that is quick to make the same group again can be answered by a rank 0 that is still finishing the last.
bool firstSight(const gocclUniqueId& id) {
  static std::mutex mutex;
  static auto& seen = *new std::unordered_set<size_t>;
  const std::lock_guard lock(mutex);
  return seen.insert(std::hash<std::string_view>{}({id.bytes, sizeof id.bytes})).second;
}

gocclUniqueId fetchId(c10d::Store& store, double timeout) {
  const Poller poller;
  gocclUniqueId id;
  do {
    const std::string key = answerKey(store.add(kDrawn, 1));
    while (!store.check({key})) {
      if (poller.elapsed() > timeout) fail("rank 0 did not join within ", timeout, " s. Check that it was started.");
      poller.sleep();
    }
    const std::vector<uint8_t> answer = store.get(key);
    if (answer.size() != sizeof id.bytes) fail("the store's key ", key, " does not hold a goccl id");
    std::memcpy(id.bytes, answer.data(), sizeof id.bytes);
  } while (!firstSight(id));
  return id;
}

// The cap keeps a deadline within the clock's range.
constexpr std::chrono::milliseconds kYear = std::chrono::hours(24 * 365);

// A timeout that the program chose applies to joining too, and zero is none. torch's own default leaves it to the core.
double initTimeoutOf(std::chrono::milliseconds timeout) {
  if (timeout == kBackendDefaultTimeout) return 0;
  return seconds(timeout.count() > 0 ? std::min(timeout, kYear) : kYear);
}

}  // namespace

Comm::Comm(c10d::Store& store, int rank, int size, const std::string& name, std::chrono::milliseconds timeout) {
  gocclUniqueId id;
  if (rank == 0) {
    check(gocclGetUniqueIdAt(&id, nullptr, nullptr));  // Many groups cannot share NCCL_COMM_ID's one address.
  } else {
    double limit = 0;
    check(gocclInitLimit(initTimeoutOf(timeout), &limit));
    id = fetchId(store, limit);
  }
  join(name, timeout, [&](const gocclConfig* config) {
    std::promise<void> stop;
    std::future<void> answering;
    if (rank == 0 && size > 1) {
      answering = std::async(std::launch::async, answerTickets, std::ref(store), id, stop.get_future().share());
    }
    const gocclResult result = gocclCommInit(&handle_, &id, rank, size, config);
    stop.set_value();
    if (result != gocclSuccess && answering.valid()) answering.get();  // A broken store is the better explanation.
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

Comm::Comm(const gocclUniqueId& id, int rank, int size, const std::string& name, std::chrono::milliseconds timeout,
           std::chrono::milliseconds joining) {
  join(name, joining, [&](const gocclConfig* given) {
    gocclConfig config = *given;
    config.timeout = seconds(std::min(timeout, kYear));
    return gocclCommInit(&handle_, &id, rank, size, &config);
  });
}

std::vector<int> Comm::failedRanks() const {
  int count = 0;
  check(gocclCommRank(handle(), nullptr, &count));
  std::vector<int> ranks(count);
  Interrupter interrupter;
  interrupter.check(gocclCommFailedRanks(handle(), ranks.data(), &count, interrupter.hook()));
  ranks.resize(count);
  return ranks;
}

std::shared_ptr<Comm> Comm::shrink(const std::vector<int>& excluded, bool revoke, const std::string& name,
                                   std::chrono::milliseconds timeout) const {
  if (revoke) check(gocclCommRevoke(handle()));
  auto child = std::make_shared<Comm>();
  child->join(name, timeout, [&](const gocclConfig* config) {
    return gocclCommShrink(&child->handle_, handle(), excluded.data(), static_cast<int>(excluded.size()), config);
  });
  child->destroyed_ = false;
  return child;
}

void Comm::join(const std::string& name, std::chrono::milliseconds timeout, const Maker& make) {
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
}

Comm::~Comm() {
  // The core logs what it finds here.
  if (!destroyed_ && !inherited() && !exiting()) gocclCommDestroy(handle_);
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
  if (!destroyed_ && !inherited()) gocclCommAbort(handle_);
}

void Comm::destroy() {
  if (inherited()) return;
  if (inSignalHandler()) {
    abort();  // Destroying would wait for the very call that this handler has paused.
    return;
  }
  if (destroyed_.exchange(true)) return;
  // Asking counts as reporting the failure, so it is left to gocclCommDestroy unless some work can report it.
  if (cudaWorks > 0) remember(gocclCommError(handle_));
  const gocclResult result = gocclCommDestroy(handle_);
  remember(result);
  check(result);
}

void Comm::remember(gocclResult result) {
  if (result == gocclSuccess || lastStatus_ != gocclSuccess) return;
  lastMessage_ = gocclLastError();
  lastStatus_ = result;
}

}  // namespace goccl
