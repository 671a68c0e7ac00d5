#include "backend.h"

#include <c10/core/impl/VirtualGuardImpl.h>

#include <algorithm>
#include <unordered_map>

#include "process.h"

namespace goccl {
namespace {

// The batches that this thread is coalescing. Another thread's calls on the same group do not join them.
thread_local std::unordered_map<std::shared_ptr<Comm>, Batch> coalescing;

}  // namespace

Backend::Backend(c10::intrusive_ptr<c10d::Store> store, int rank, int size, std::chrono::milliseconds timeout,
                 std::string name, std::shared_ptr<Comm> comm)
    : c10d::Backend(rank, size),
      store_(std::move(store)),
      name_(std::move(name)),
      initialTimeout_(timeout),
      comm_(comm ? std::move(comm) : std::make_shared<Comm>(*store_, rank, size, name_, timeout)),
      timeout_(timeout) {
  init();
}

c10::intrusive_ptr<Backend> Backend::subgroup(c10::intrusive_ptr<c10d::Store> store, const std::vector<int>& ranks,
                                              std::chrono::milliseconds timeout, std::string name) {
  auto comm = std::make_shared<Comm>(*comm_, ranks, name, timeout);
  const auto rank = static_cast<int>(std::find(ranks.begin(), ranks.end(), rank_) - ranks.begin());
  return c10::make_intrusive<Backend>(std::move(store), rank, static_cast<int>(ranks.size()), timeout, std::move(name),
                                      std::move(comm));
}

// Returns a copy, because torch edits the options to make those of a child group.
c10::intrusive_ptr<Backend::Options> Backend::getBackendOptions() {
  auto options = c10::make_intrusive<Options>(getBackendName(), timeout_.load());
  options->group_name = name_;
  return options;
}

std::shared_ptr<Comm> Backend::comm() const {
  const std::lock_guard lock(mutex_);
  return comm_;
}

void Backend::setTimeout(std::chrono::milliseconds timeout) { timeout_ = timeout; }

c10d::ErrorType Backend::getError() {
  const gocclResult status = comm()->status();
  if (status == gocclSuccess) return c10d::ErrorType::SUCCESS;
  if (status == gocclTimeout) return c10d::ErrorType::TIMEOUT;
  return status == gocclRankLost ? c10d::ErrorType::REMOTE_ERROR : c10d::ErrorType::COMM_ERROR;
}

void Backend::suspend() {
  Interrupter interrupter;
  interrupter.check(gocclCommSuspend(comm()->handle(), interrupter.hook()));
}

void Backend::resume() {
  Interrupter interrupter;
  interrupter.check(gocclCommResume(comm()->handle(), interrupter.hook()));
}

// The keys are those of torch's NCCL backend.
std::unordered_map<std::string, uint64_t> Backend::getMemoryStats() {
  uint64_t bytes = 0;
  int suspended = 0;
  check(gocclCommMemory(comm()->handle(), &bytes, &suspended));
  return {{"suspend", bytes}, {"suspended", suspended}, {"persist", 0}, {"total", bytes}};
}

c10::intrusive_ptr<c10d::Backend> Backend::split(const c10::intrusive_ptr<c10d::Store>& store,
                                                 const std::vector<int>& ranks,
                                                 const c10::intrusive_ptr<Options>& opts) {
  for (const int rank : ranks) {
    if (rank < 0 || rank >= size_) fail("cannot split off rank ", rank, " from a group of ", size_);
  }
  const auto self = std::find(ranks.begin(), ranks.end(), rank_);
  if (self == ranks.end()) return nullptr;
  return child(store, *opts, [&] { return subgroup(store, ranks, opts->timeout, opts->group_name); });
}

c10::intrusive_ptr<c10d::Backend> Backend::merge(const c10::intrusive_ptr<c10d::Store>& store,
                                                 const c10::intrusive_ptr<Options>& opts, const int& rank,
                                                 const int& size) {
  return child(store, *opts,
               [&] { return c10::make_intrusive<Backend>(store, rank, size, opts->timeout, opts->group_name); });
}

// Makes the backend of a child group, or returns the last one again. torch may ask once for each device type, with the
// same store and name, and keeps only the first answer.
c10::intrusive_ptr<c10d::Backend> Backend::child(const c10::intrusive_ptr<c10d::Store>& store, const Options& opts,
                                                 c10::function_ref<c10::intrusive_ptr<Backend>()> make) {
  std::unique_lock lock(mutex_);
  const auto last = lastChild_;
  lock.unlock();
  const auto known = c10::static_intrusive_pointer_cast<Backend>(last.lock());
  if (known && known->store_ == store && known->name_ == opts.group_name) return known;
  auto made = make();
  lock.lock();
  lastChild_ = c10::intrusive_ptr<c10d::Backend>(made);
  return made;
}

at::Tensor Backend::allocateTensor(long size, at::TensorOptions options) {
  if (!options.device().is_cpu() || size <= 0) return at::empty({size}, options);
  void* memory = nullptr;
  check(gocclHostAlloc(&memory, size * options.dtype().itemsize()));
  return at::from_blob(memory, {size}, [](void* data) { gocclHostFree(data); }, options);
}

void Backend::startCoalescing() { coalescing[comm_] = Batch(); }

void Backend::cancelCoalescing() { coalescing.erase(comm_); }

WorkPtr Backend::endCoalescing() {
  auto open = coalescing.extract(comm_);
  if (!open) fail("coalescing was ended without being started, or after one of its calls was refused");
  return launch({c10d::OpType::COALESCED, "goccl:coalesced"}, true, std::move(open.mapped()));
}

WorkPtr Backend::submit(Label label, Mode mode, c10::function_ref<void(Batch&)> fill) {
  if (const auto open = coalescing.find(comm_); open != coalescing.end()) {
    try {
      fill(open->second);
    } catch (const std::exception&) {
      coalescing.erase(open);  // torch will not end this batch, and later calls must not join it.
      throw;
    }
    return nullptr;
  }
  Batch batch;
  fill(batch);
  return launch(label, mode, std::move(batch));
}

WorkPtr Backend::launch(Label label, Mode mode, Batch&& batch) {
  // While the timeout is still the initial one, pass 0, which means the communicator's own. Only the communicator knows
  // whether GOCCL_TIMEOUT overrides it.
  std::chrono::milliseconds timeout = timeout_;
  if (timeout == initialTimeout_) timeout = {};
  if (mode.timeout.count() > 0) timeout = mode.timeout;

  const bool messages = batch.pointToPoint();
  const c10::Device device = batch.device();
  const auto start = [&](const Launch& how) -> WorkPtr {
    if (device.is_cpu() && !messages) streams_.startDeferredBarrier(*comm_);
    if (!mode.async) {
      run(how, batch);
      return nullptr;
    }
    if (device.is_cpu()) return startOnHost(how, std::move(batch));
    if (messages) return startMessages(how, std::move(batch));
    return startOnStream(how, std::move(batch), sideStream(device));
  };

  WorkPtr work;
  postponingSignals([&] {
    try {
      const uint64_t sequence = messages ? sequence_.load() : ++sequence_;
      work = start({comm_, streams_, label, rank_, sequence, seconds(timeout)});
    } catch (const std::exception&) {
      if (!messages) --sequence_;  // A refused call does not count, as the other ranks have not made it.
      comm_->releaseStreams();
      throw;
    }
    if (device.is_cuda()) streams_.noteDevice(device);
  });
  return work;
}

c10::Stream Backend::sideStream(c10::Device device) {
  const std::lock_guard lock(mutex_);
  // High priority, so that peers do not wait for our compute. Programs also rarely draw from that pool.
  if (!side_ || side_->device() != device) {
    side_ = c10::impl::VirtualGuardImpl(device.type()).getStreamFromGlobalPool(device, true);
  }
  return *side_;
}

}  // namespace goccl
