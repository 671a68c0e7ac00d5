#include "work.h"

#include <ATen/record_function.h>
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>

#include <algorithm>
#include <atomic>
#include <mutex>

#include "completer.h"
#include "process.h"

namespace goccl {
namespace {

using Future = c10::ivalue::Future;
using FuturePtr = c10::intrusive_ptr<Future>;

c10::Stream currentStream(c10::Device device) { return c10::impl::VirtualGuardImpl(device.type()).getStream(device); }

// A batch that has been handed to the core. It outlives its Work if that is dropped early.
class Flight {
 public:
  Flight(std::shared_ptr<Comm> comm, Batch&& batch) : comm(std::move(comm)), batch(std::move(batch)) {}
  ~Flight() {
    if (handle_ && !comm->inherited()) gocclWorkFree(handle_);
  }

  void start(double timeout, void* stream) {
    if (batch.empty()) return;
    const auto calls = batch.seal(comm->handle(), timeout, stream);
    check(gocclStart(calls.data(), calls.size(), &handle_));
  }

  // Waits for at most `limit` seconds, and says whether the calls have ended. By then CPU tensors hold their results.
  bool await(double limit) noexcept {
    if (ended_) return true;
    const gocclResult result = handle_ ? gocclWorkWait(handle_, limit) : gocclSuccess;
    if (result == gocclInProgress) return false;
    const std::lock_guard lock(mutex_);
    if (ended_) return true;
    error_ = errorOf(result);
    try {
      if (!error_ && batch.device().is_cpu()) batch.copyBack();
    } catch (const std::exception&) {
      error_ = std::current_exception();
    }
    ended_ = true;
    return true;
  }

  std::exception_ptr error() const { return ended_ ? error_ : nullptr; }

  void join(const c10::Stream& stream) const { check(gocclWorkJoin(handle_, stream.native_handle())); }

  int source() const {
    int rank = GOCCL_ANY_RANK;
    if (handle_) check(gocclWorkSource(handle_, &rank));
    return rank;
  }

  const std::shared_ptr<Comm> comm;
  Batch batch;

 private:
  gocclWork handle_ = 0;
  std::mutex mutex_;  // Held by the thread that sets the two below.
  std::atomic<bool> ended_{false};
  std::exception_ptr error_;
};

// Keeps the tensors of a dropped Work alive until its calls end.
void adopt(const std::shared_ptr<Flight>& flight, std::function<void()> then) {
  watch({nullptr, [flight](double limit) { return flight->await(limit); }, std::move(then)});
}

[[noreturn]] void failWait(std::chrono::milliseconds timeout) {
  fail("Work.wait() timed out after ", seconds(timeout), " s. The call goes on: wait again, or abort the group.");
}

class Work : public c10d::Work {
 public:
  Work(const Launch& launch, Batch&& batch)
      : c10d::Work(launch.rank, launch.label.type, at::hasCallbacks() ? launch.label.title : nullptr,
                   at::hasCallbacks() ? std::optional(batch.profiled().vec()) : std::nullopt),
        flight_(std::make_shared<Flight>(launch.comm, std::move(batch))),
        sequence_(launch.sequence) {}

  bool isSuccess() const override { return !exception(); }
  std::vector<at::Tensor> result() override { return flight_->batch.results().vec(); }
  void abort() override { flight_->comm->abort(); }
  uint64_t getSequencenumber() const override { return sequence_; }

  int sourceRank() const override {
    const int rank = flight_->source();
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
      watch({lane(), [self](double limit) { return self->awaitEnd(limit); }, settle});
    }
    return future;
  }

 protected:
  // Waits for at most `limit` seconds, and says whether the calls have ended.
  virtual bool awaitEnd(double limit) { return flight_->await(limit); }

  // A group's collectives end in order.
  virtual const void* lane() const { return flight_->batch.pointToPoint() ? nullptr : flight_->comm.get(); }

  FuturePtr newFuture() const {
    const c10::Device device = flight_->batch.device();
    return c10::make_intrusive<Future>(c10::ListType::ofTensors(),
                                       device.is_cuda() ? std::vector{device} : std::vector<c10::Device>{});
  }

  void endProfile() { finish(); }

  const std::shared_ptr<Flight> flight_;

 private:
  c10d::WorkResult outcome() const {
    if (!exception()) return c10d::WorkResult::SUCCESS;
    return flight_->comm->status() == gocclTimeout ? c10d::WorkResult::TIMEOUT : c10d::WorkResult::COMM_ERROR;
  }

  const uint64_t sequence_;
};

class HostWork final : public Work {
 public:
  HostWork(const Launch& launch, Batch&& batch) : Work(launch, std::move(batch)) {
    flight_->start(launch.timeout, nullptr);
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
    while (!flight_->await(slice())) {
      if (slice() == 0) failWait(timeout);
      runSignalHandlers();
    }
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

void run(const Launch& launch, Batch& batch) {
  if (batch.empty()) return;
  at::RecordFunction profile(at::RecordScope::USER_SCOPE);
  if (profile.isActive()) {
    const std::vector<c10::IValue> inputs(batch.profiled().begin(), batch.profiled().end());
    profile._setAsync();  // As Gloo and NCCL mark even their blocking calls.
    profile.before(launch.label.title, c10::ArrayRef<const c10::IValue>(inputs.data(), inputs.size()));
  }
  c10::OptionalDeviceGuard guard;
  void* stream = nullptr;
  if (batch.device().is_cuda()) {
    guard.reset_device(batch.device());
    stream = currentStream(batch.device()).native_handle();
  }
  Interrupter interrupter;
  const auto calls = batch.seal(launch.comm->handle(), launch.timeout, stream, interrupter.hook());
  interrupter.check(gocclRun(calls.data(), calls.size()));
  batch.copyBack();
}

WorkPtr startOnHost(const Launch& launch, Batch&& batch) {
  return c10::make_intrusive<HostWork>(launch, std::move(batch));
}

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
