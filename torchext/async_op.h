// What asynchronous calls on the CPU and on CUDA have in common.
#pragma once

#include <ATen/record_function.h>

#include <atomic>
#include <mutex>

#include "completer.h"
#include "process.h"
#include "work.h"

namespace goccl {

using Future = c10::ivalue::Future;
using FuturePtr = c10::intrusive_ptr<Future>;

inline c10::Stream currentStream(c10::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

// A batch that has been handed to the core. It outlives its Work if that is dropped early.
class AsyncOp {
 public:
  AsyncOp(std::shared_ptr<Comm> comm, Batch&& batch) : comm(std::move(comm)), batch(std::move(batch)) {}
  ~AsyncOp() {
    if (handle_ && !comm->inherited()) gocclWorkFree(handle_);
  }

  void start(double timeout, void* stream) {
    if (!batch.empty()) check(batch.start(comm->handle(), timeout, stream, handle_));
  }

  // Takes the place of start for a batch that is not ready to start. Whoever waits for the calls starts them once it
  // is.
  void defer(double timeout) {
    deferredTimeout_ = timeout;
    deferred_ = true;
  }

  // Waits for at most `limit` seconds, and says whether the calls have started, or have failed to.
  bool awaitStart(double limit) noexcept {
    if (!deferred_) return true;
    for (const Poller poller; !tryStart(); poller.pause()) {
      if (poller.elapsed() >= limit) return false;
    }
    return true;
  }

  // Waits for at most `limit` seconds, and says whether the calls have ended. By then CPU tensors hold their results.
  bool await(double limit) noexcept {
    if (!awaitStart(limit)) return false;
    if (ended_) return true;
    const gocclResult result = handle_ ? gocclWorkWait(handle_, limit) : gocclSuccess;
    if (result == gocclInProgress) return false;
    const std::lock_guard lock(mutex_);
    if (ended_) return true;
    error_ = errorOf(result);
    ended_ = true;
    return true;
  }

  std::exception_ptr error() const { return ended_ ? error_ : nullptr; }

  // Makes `stream` wait for the calls.
  void join(const c10::Stream& stream) const { check(gocclWorkJoin(handle_, stream.native_handle())); }

  // Returns the sender of a completed receive, or GOCCL_ANY_RANK.
  int source() const {
    int rank = GOCCL_ANY_RANK;
    if (!deferred_ && handle_) check(gocclWorkSource(handle_, &rank));
    return rank;
  }

  const std::shared_ptr<Comm> comm;
  Batch batch;

 private:
  bool tryStart() noexcept {
    const std::lock_guard lock(mutex_);
    if (!deferred_) return true;
    try {
      if (!batch.readyToStart()) return false;
      start(deferredTimeout_, nullptr);
    } catch (const std::exception&) {
      comm->interrupt();  // The other ranks would wait for these calls.
      error_ = std::current_exception();
      ended_ = true;
    }
    batch.readyToStart = nullptr;
    deferred_ = false;
    return true;
  }

  gocclWork handle_ = 0;  // Others may read it once deferred_ is false.
  double deferredTimeout_ = 0;

  std::mutex mutex_;  // Held by the thread that sets the three below.
  std::atomic<bool> deferred_{false};
  std::atomic<bool> ended_{false};
  std::exception_ptr error_;
};

// Keeps the tensors of a dropped Work alive until its calls end.
inline void keepUntilEnded(const std::shared_ptr<AsyncOp>& op, std::function<void()> then) {
  watch({nullptr, [op](double limit) { return op->await(limit); }, std::move(then)});
}

[[noreturn]] inline void failWait(std::chrono::milliseconds timeout) {
  fail("Work.wait() timed out after ", seconds(timeout), " s. The call goes on: wait again, or abort the group.");
}

// The base of HostWork and CudaWork. torch gives the program one for each asynchronous call.
class Work : public c10d::Work {
 public:
  Work(const Launch& launch, Batch&& batch)
      : c10d::Work(launch.rank, launch.label.type, at::hasCallbacks() ? launch.label.title : nullptr,
                   at::hasCallbacks() ? std::optional(batch.profiled()) : std::nullopt),
        op_(std::make_shared<AsyncOp>(launch.comm, std::move(batch))),
        sequence_(launch.sequence) {}

  bool isSuccess() const override { return !exception(); }
  std::vector<at::Tensor> result() override { return op_->batch.results().vec(); }
  void abort() override { op_->comm->abort(); }
  uint64_t getSequencenumber() const override { return sequence_; }

  int sourceRank() const override {
    const int rank = op_->source();
    if (rank == GOCCL_ANY_RANK) fail("only a completed receive has a source rank");
    return rank;
  }

  FuturePtr getFutureResult() override {
    const auto future = c10::make_intrusive<Future>(c10::AnyEnumType::get());
    const auto self = c10::intrusive_ptr<Work>::reclaim_copy(this);
    const auto settle = [self, future] { future->markCompleted(static_cast<int64_t>(self->outcome())); };
    if (exiting()) wait(kNoTimeout);
    if (exiting() || awaitEnd(0)) {
      settle();
    } else {
      watch({queue(), [self](double limit) { return self->awaitEnd(limit); }, settle});
    }
    return future;
  }

 protected:
  // Waits for at most `limit` seconds, and says whether the calls have ended.
  virtual bool awaitEnd(double limit) { return op_->await(limit); }

  // Returns the key of the completer's queue. A group's collectives end in order, but its sends and receives do not.
  virtual const void* queue() const { return op_->batch.pointToPoint() ? nullptr : op_->comm.get(); }

  FuturePtr newFuture() const {
    const c10::Device device = op_->batch.device();
    return c10::make_intrusive<Future>(c10::ListType::ofTensors(),
                                       device.is_cuda() ? std::vector{device} : std::vector<c10::Device>{});
  }

  void endProfile() { finish(); }

  const std::shared_ptr<AsyncOp> op_;

 private:
  c10d::WorkResult outcome() const {
    if (!exception()) return c10d::WorkResult::SUCCESS;
    return op_->comm->status() == gocclTimeout ? c10d::WorkResult::TIMEOUT : c10d::WorkResult::COMM_ERROR;
  }

  const uint64_t sequence_;
};

}  // namespace goccl
