#include "work.h"

#include <algorithm>

#include "flight.h"

namespace goccl {
namespace {

class HostWork final : public Work {
 public:
  HostWork(const Launch& launch, Batch&& batch) : Work(launch, std::move(batch)) {
    if (!flight_->batch.gate) {
      flight_->start(launch.timeout, nullptr);
      return;
    }
    flight_->hold(launch.timeout);
    launch.streams.holdBarrier([flight = flight_] { return flight->awaitStart(0); });
    watch({flight_.get(), [flight = flight_](double limit) { return flight->awaitStart(limit); }, [] {}});
  }

  ~HostWork() override {
    try {
      if (!flight_->comm->inherited() && !flight_->await(0)) adopt(flight_, [] {});
    } catch (const std::system_error&) {
      // It is queued, and the next thread that can be started takes it.
    }
  }

  // An override only where torch has it. CudaWork goes without, or the flight recorder would poll inside a capture.
  bool hasFutureResult() const { return true; }

  bool isCompleted() override { return flight_->await(0); }

  std::exception_ptr exception() const override {
    flight_->await(0);
    return flight_->error();
  }

  bool wait(std::chrono::milliseconds timeout) override {
    const Poller clock;
    const auto slice = [&] {
      return timeout.count() > 0 ? std::clamp(seconds(timeout) - clock.elapsed(), 0.0, kSliceSeconds) : kSliceSeconds;
    };
    postponingSignals([&] {
      while (!flight_->await(slice())) {
        if (slice() == 0) failWait(timeout);
        runSignalHandlers();
      }
    });
    if (const FuturePtr future = complete()) future->wait();
    if (flight_->error()) std::rethrow_exception(flight_->error());
    return true;
  }

  FuturePtr getFuture() override {
    {
      const std::lock_guard lock(mutex_);
      if (future_) return future_;
      future_ = newFuture();
    }
    if (exiting()) wait(kNoTimeout);
    if (flight_->await(0)) {
      complete();
    } else {
      watch({lane(), [flight = flight_](double limit) { return flight->await(limit); },
             [self = c10::intrusive_ptr<HostWork>::reclaim_copy(this)] { self->complete(); }});
    }
    return future_;
  }

 private:
  // Once the calls have ended: completes the future, unless another thread is doing so, and returns it if there is one.
  FuturePtr complete() {
    endProfile();
    std::unique_lock lock(mutex_);
    FuturePtr future = future_;
    if (!future || std::exchange(futureClaimed_, true)) return future;
    lock.unlock();
    if (flight_->error()) {
      future->setError(flight_->error());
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
  if (batch.gate) passGate(batch.gate, comm);
  check(batch.runOnHost(comm.handle(), launch.timeout, Interrupter::hook()));
}

WorkPtr startOnHost(const Launch& launch, Batch&& batch) {
  return c10::make_intrusive<HostWork>(launch, std::move(batch));
}

}  // namespace goccl
