#include "work.h"

#include <algorithm>

#include "async_op.h"

namespace goccl {
namespace {

// The Work of asynchronous calls on CPU tensors.
class HostWork final : public Work {
 public:
  HostWork(const Launch& launch, Batch&& batch) : Work(launch, std::move(batch)) {
    if (!op_->batch.readyToStart) {
      op_->start(launch.timeout, nullptr);
      return;
    }
    op_->defer(launch.timeout);
    launch.streams.deferBarrier([op = op_] { return op->awaitStart(0); });
    watch({op_.get(), [op = op_](double limit) { return op->awaitStart(limit); }, [] {}});
  }

  ~HostWork() override {
    try {
      if (!op_->comm->inherited() && !op_->await(0)) keepUntilEnded(op_, [] {});
    } catch (const std::system_error&) {
      // No thread could be started. The job stays queued, and the next thread that starts takes it.
    }
  }

  // This lacks `override` because only some releases of torch have it. CudaWork must not define it, or torch's flight
  // recorder would poll the Work while a graph is being captured.
  bool hasFutureResult() const { return true; }

  bool isCompleted() override { return op_->await(0); }

  std::exception_ptr exception() const override {
    op_->await(0);
    return op_->error();
  }

  bool wait(std::chrono::milliseconds timeout) override {
    const Poller clock;
    const auto slice = [&] {
      return timeout.count() > 0 ? std::clamp(seconds(timeout) - clock.elapsed(), 0.0, kSliceSeconds) : kSliceSeconds;
    };
    postponingSignals([&] {
      while (!op_->await(slice())) {
        if (slice() == 0) failWait(timeout);
        runSignalHandlers();
      }
    });
    if (const FuturePtr future = complete()) future->wait();
    if (op_->error()) std::rethrow_exception(op_->error());
    return true;
  }

  FuturePtr getFuture() override {
    {
      const std::lock_guard lock(mutex_);
      if (future_) return future_;
      future_ = newFuture();
    }
    if (exiting()) wait(kNoTimeout);
    if (op_->await(0)) {
      complete();
    } else {
      watch({queue(), [op = op_](double limit) { return op->await(limit); },
             [self = c10::intrusive_ptr<HostWork>::reclaim_copy(this)] { self->complete(); }});
    }
    return future_;
  }

 private:
  // Completes the future, unless another thread is doing so, and returns it if there is one. The calls must have ended.
  FuturePtr complete() {
    endProfile();
    std::unique_lock lock(mutex_);
    FuturePtr future = future_;
    if (!future || futureClaimed_) return future;
    futureClaimed_ = true;
    lock.unlock();
    if (op_->error()) {
      future->setError(op_->error());
    } else {
      future->markCompleted(result());
    }
    return future;
  }

  // Guarded by mutex_.
  FuturePtr future_;
  bool futureClaimed_ = false;
};

}  // namespace

void run(const Launch& launch, Batch& batch) {
  if (batch.empty()) return;
  at::RecordFunction profile(at::RecordScope::USER_SCOPE);
  if (profile.isActive()) {
    const std::vector<at::Tensor> tensors = batch.profiled();
    const std::vector<c10::IValue> inputs(tensors.begin(), tensors.end());
    profile._setAsync();  // As Gloo and NCCL mark even their blocking calls.
    profile.before(launch.label.title, c10::ArrayRef<const c10::IValue>(inputs.data(), inputs.size()));
  }
  Comm& comm = *launch.comm;
  if (batch.device().is_cuda()) return runOnCurrentStream(launch, batch);
  if (batch.readyToStart) waitUntilReady(batch.readyToStart, comm);
  check(batch.runOnHost(comm.handle(), launch.timeout, Interrupter::hook()));
}

WorkPtr startOnHost(const Launch& launch, Batch&& batch) {
  return c10::make_intrusive<HostWork>(launch, std::move(batch));
}

}  // namespace goccl
