#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>

#include "flight.h"

namespace goccl {
namespace {

// Nothing here asks CUDA about progress unless the caller does, so all of it can be captured in a graph.
class CudaWork final : public Work {
 public:
  CudaWork(const Launch& launch, Batch&& batch)
      : Work(launch, std::move(batch)), origin_(currentStream(flight_->batch.device())) {
    ++flight_->comm->cudaWorks;
  }

  void runOn(const c10::Stream& side, double timeout) {
    c10::Event inputsReady(c10::kCUDA);
    inputsReady.record(origin_);
    inputsReady.block(side);
    const c10::StreamGuard guard(side);
    try {
      const auto calls = flight_->batch.seal(flight_->comm->handle(), timeout, side.native_handle());
      check(gocclRun(calls.data(), calls.size()));
    } catch (const std::exception&) {
      end_.record(side);  // A capture cannot end until the side stream has rejoined it.
      end_.block(origin_);
      throw;
    }
    endOn(side);
    makeFuture();  // Now, while the end of the side stream is the end of these calls.
    endProfile();
  }

  void start(double timeout) {
    const c10::DeviceGuard guard(origin_.device());
    flight_->start(timeout, origin_.native_handle());
    started_ = true;
    endProfile();
  }

  // The allocator reuses freed memory in the order of the stream that issued the calls. Unless that stream has waited
  // for them, it has to be told.
  ~CudaWork() override {
    --flight_->comm->cudaWorks;
    try {
      if (originWaited_ || flight_->comm->inherited()) return;
      if (endStream_) {
        flight_->batch.recordOn(*endStream_);
      } else if (started_) {
        adopt(flight_, [flight = flight_, origin = origin_] {
          const c10::StreamGuard guard(origin);
          if (!flight->error()) flight->batch.copyBack();
        });
      }
    } catch (const std::exception& error) {
      TORCH_WARN("goccl: could not release the tensors of an asynchronous call: ", error.what());
    }
  }

  bool isCompleted() override {
    if (exception()) return true;
    const std::lock_guard lock(mutex_);
    if (!endStream_) {
      if (!flight_->await(0)) return false;
      if (flight_->error()) return true;
      join(currentStream(origin_.device()));  // The results may still be in stand-ins.
    }
    if (!end_.query()) return false;
    // A failure is recorded before it releases the stream.
    succeeded_ = succeeded_ || flight_->comm->status() == gocclSuccess;
    return true;
  }

  std::exception_ptr exception() const override {
    if (succeeded_) return nullptr;
    return flight_->error() ? flight_->error() : flight_->comm->failure();
  }

  void synchronize() override {
    const std::lock_guard lock(mutex_);
    join(currentStream(origin_.device()));
  }

  void blockCurrentStream() override { synchronize(); }

  // As with NCCL, it blocks the CPU only if it is given a timeout.
  bool wait(std::chrono::milliseconds timeout) override {
    synchronize();
    for (const Poller poller; timeout.count() > 0 && !isCompleted(); poller.sleep()) {
      if (poller.elapsed() > seconds(timeout)) failWait(timeout);
    }
    if (const std::exception_ptr error = exception()) std::rethrow_exception(error);
    return true;
  }

  FuturePtr getFuture() override {
    if (const std::exception_ptr error = exception()) {
      FuturePtr failed = newFuture();
      failed->setError(error);
      return failed;
    }
    const std::lock_guard lock(mutex_);
    if (!future_) {
      const c10::Stream side = c10::impl::VirtualGuardImpl(c10::kCUDA).getStreamFromGlobalPool(origin_.device());
      const c10::StreamGuard guard(side);
      if (!endStream_) {
        end_.record(origin_);  // Brings the side stream into a capture.
        end_.block(side);
      }
      join(side);
      makeFuture();
    }
    return future_;
  }

 private:
  bool awaitEnd(double limit) override {
    if (started_) return Work::awaitEnd(limit);
    for (const Poller poller; !isCompleted(); poller.sleep()) {
      if (poller.elapsed() >= limit) return false;
    }
    return true;
  }

  const void* lane() const override { return started_ ? Work::lane() : endStream_->native_handle(); }

  // Makes `stream` wait for the results.
  void join(const c10::Stream& stream) {
    if (!endStream_) {
      const c10::StreamGuard guard(stream);
      flight_->join(stream);
      endOn(stream);
    } else if (stream != *endStream_) {
      end_.block(stream);
    }
    originWaited_ = originWaited_ || stream == origin_;
  }

  // Finishes on `stream`, which is current and already follows the calls.
  void endOn(const c10::Stream& stream) {
    endStream_ = stream;
    flight_->batch.copyBack();
    end_.record(stream);
  }

  // Those who use a CUDA future wait for the stream that was current when it was completed.
  void makeFuture() {
    future_ = newFuture();
    future_->markCompleted(result());
  }

  const c10::Stream origin_;
  bool started_ = false;
  std::atomic<bool> succeeded_{false};

  // Guarded by mutex_.
  std::optional<c10::Stream> endStream_;  // Where end_ was recorded.
  c10::Event end_{c10::kCUDA};
  bool originWaited_ = false;
  FuturePtr future_;
};

}  // namespace

WorkPtr startOnStream(const Launch& launch, Batch&& batch, const c10::Stream& side) {
  auto work = c10::make_intrusive<CudaWork>(launch, std::move(batch));
  work->runOn(side, launch.timeout);
  return work;
}

WorkPtr startMessages(const Launch& launch, Batch&& batch) {
  auto work = c10::make_intrusive<CudaWork>(launch, std::move(batch));
  work->start(launch.timeout);
  return work;
}

}  // namespace goccl
