#include <c10/core/DeviceGuard.h>
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>

#include "flight.h"

namespace goccl {
namespace {

// Gives the program a failure. It then knows not to use the outputs, so their streams may go on.
void reportFailure(const Comm& comm, const std::exception_ptr& error) {
  if (!error) return;
  comm.releaseStreams();
  std::rethrow_exception(error);
}

thread_local bool inCallback = false;

// Under a blocking wait, a future's callbacks run on another thread. They may make collectives, as PowerSGD's do, and
// those must come before this thread's next one on every rank.
void awaitCallbacks(const Comm& comm) {
  if (inCallback || comm.cudaFutures == 0) return;
  for (const Poller poller; comm.cudaFutures > 0;) poller.sleep();
}

// Receives with one peer and tag are matched in order, so a program may wait for the last one alone. The core sees to
// that, but knows nothing of the copies from stand-ins. `calls` is the communicator's count with the batch.
void joinEarlierReceives(Comm& comm, const Batch& batch, uint64_t calls) {
  if (comm.copiedReceives.empty() || isCapturing(currentStream(batch.device()))) return;
  for (const Source& source : batch.sources()) {
    for (const WorkPtr& earlier : comm.copiedReceives.takeBefore(source, calls)) earlier->wait();
  }
}

// Nothing here asks CUDA about progress unless the caller does, so all of it can be captured in a graph.
class CudaWork final : public Work {
 public:
  CudaWork(const Launch& launch, Batch&& batch)
      : Work(launch, std::move(batch)), origin_(currentStream(flight_->batch.device())) {
    ++flight_->comm->cudaWorks;
  }

  void runOn(const c10::Stream& side, const Launch& launch) {
    awaitCallbacks(*flight_->comm);
    c10::Event inputsReady(c10::kCUDA);
    inputsReady.record(origin_);
    inputsReady.block(side);
    const c10::StreamGuard guard(side);
    try {
      check(flight_->batch.enqueue(flight_->comm->handle(), launch.timeout, side, launch.streams));
    } catch (const std::exception&) {
      end_.record(side);  // A capture cannot end until the side stream has rejoined it.
      end_.block(origin_);
      throw;
    }
    endOn(side);
    calls_ = flight_->comm->cudaCalls();
    if (!waitsOnHost(side)) makeFuture();  // Now, while the end of the side stream is the end of these calls.
    endProfile();
  }

  void start(double timeout) {
    const c10::DeviceGuard guard(origin_.device());
    flight_->start(timeout, origin_.native_handle());
    started_ = true;
    calls_ = flight_->comm->cudaCalls();
    if (flight_->batch.copiesBack() && !isCapturing(origin_)) copyBackUnasked();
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
        // Nobody can wait for the calls any more, but the program can still synchronise the GPU and read.
        if (!exception()) trapOnFailure();
      } else if (started_) {
        adopt(flight_, [] {});
      }
    } catch (const std::exception& error) {
      TORCH_WARN("goccl: could not release the tensors of an asynchronous call: ", error.what());
    }
  }

  bool isCompleted() override {
    if (!hasEnded()) return false;
    if (exception()) holdCurrentStream();  // The program may go on to the outputs without asking how the calls ended.
    return true;
  }

  std::exception_ptr exception() const override {
    if (succeeded_) return nullptr;
    return flight_->error() ? flight_->error() : flight_->comm->failure();
  }

  void synchronize() override {
    if (started_) joinEarlierReceives(*flight_->comm, flight_->batch, calls_);
    try {
      const std::lock_guard lock(mutex_);
      join(currentStream(origin_.device()));
      trapOnFailure();
    } catch (const c10::DistBackendError&) {
      reportFailure(*flight_->comm, std::current_exception());
    }
  }

  void blockCurrentStream() override { synchronize(); }

  // As with NCCL, it blocks the CPU only if it is given a timeout, or under a blocking wait.
  bool wait(std::chrono::milliseconds timeout) override {
    if (timeout.count() > 0 || waitsOnHost(currentStream(origin_.device()))) {
      postponingSignals([&] {
        for (const Poller poller; !hasEnded(); poller.sleep()) {
          if (timeout.count() > 0 && poller.elapsed() > seconds(timeout)) failWait(timeout);
        }
      });
    }
    reportFailure(*flight_->comm, exception());
    synchronize();
    return true;
  }

  FuturePtr getFuture() override {
    if (const std::exception_ptr error = exception()) {
      if (flight_->comm->blockingWait()) flight_->comm->releaseStreams();  // Otherwise the program may never look.
      FuturePtr failed = newFuture();
      failed->setError(error);
      return failed;
    }
    const std::lock_guard lock(mutex_);
    if (!future_ && waitsOnHost(currentStream(origin_.device())) && !exiting()) {
      completeLater();
    } else if (!future_) {
      const c10::Stream side = poolStream();
      const c10::StreamGuard guard(side);
      if (!endStream_) {
        end_.record(origin_);  // Brings the side stream into a capture.
        end_.block(side);
      }
      join(side);
      makeFuture();
    }
    if (!completesLater_) trapOnFailure();
    return future_;
  }

 private:
  bool waitsOnHost(const c10::Stream& stream) const { return flight_->comm->blockingWait() && !isCapturing(stream); }

  c10::Stream poolStream() const {
    return c10::impl::VirtualGuardImpl(c10::kCUDA).getStreamFromGlobalPool(origin_.device());
  }

  // Call it once the program can put work behind the calls.
  void trapOnFailure() const {
    if (!succeeded_) flight_->comm->trapOnFailure(calls_);
  }

  // A receive into a contiguous tensor lands whether or not the program waits for it, so one into a stand-in must too.
  void copyBackUnasked() {
    const auto self = c10::intrusive_ptr<CudaWork>::reclaim_copy(this);
    const auto copied = [self, stream = poolStream()](double limit) {
      const c10::StreamGuard guard(stream);
      return self->flight_->await(limit) && self->hasEnded();
    };
    if (flight_->batch.size() > 1) return watch({nullptr, copied, [] {}});  // Its other calls may end much later.
    const Source source = flight_->batch.sources().front();
    flight_->comm->copiedReceives.add(source, calls_, this);
    watch({nullptr, copied, [self, source] { self->flight_->comm->copiedReceives.remove(source, self->calls_); }});
  }

  // Whether the calls have ended, well or not.
  bool hasEnded() {
    if (exception()) return true;
    const c10::DeviceGuard guard(origin_.device());
    const std::lock_guard lock(mutex_);
    if (!endStream_) {
      if (!flight_->await(0)) return false;
      if (flight_->error()) return true;
      join(currentStream(origin_.device()));  // The results may still be in stand-ins.
    }
    if (!end_.query()) return false;
    // A failure is recorded before anything releases the stream.
    succeeded_ = succeeded_ || flight_->comm->status() == gocclSuccess;
    return true;
  }

  void holdCurrentStream() {
    try {
      const std::lock_guard lock(mutex_);
      join(currentStream(origin_.device()));
    } catch (const c10::DistBackendError&) {
      // The core holds the stream of a join that fails.
    }
  }

  // This serves futures that the host waits for, and so that give the program the failure.
  bool awaitEnd(double limit) override {
    try {
      if (started_ && !Work::awaitEnd(limit)) return false;
      for (const Poller poller; !started_ && !hasEnded(); poller.sleep()) {
        if (poller.elapsed() >= limit) return false;
      }
    } catch (const c10::Error&) {
      flight_->comm->interrupt();  // The GPU has failed, so the calls will never end.
    }
    if (exception()) flight_->comm->releaseStreams();
    return true;
  }

  // Makes a future that completes only when the calls have ended, so that waiting for it blocks the host. DDP does
  // that.
  void completeLater() {
    future_ = newFuture();
    completesLater_ = true;
    flight_->comm->cudaFutures += !started_;
    const auto self = c10::intrusive_ptr<CudaWork>::reclaim_copy(this);
    watch({lane(), [self](double limit) { return self->awaitEnd(limit); }, [self] { self->completeFuture(); }});
  }

  void completeFuture() {
    inCallback = true;
    try {
      if (const std::exception_ptr error = exception()) std::rethrow_exception(error);
      const c10::Stream stream = poolStream();
      const c10::StreamGuard guard(stream);
      {
        const std::lock_guard lock(mutex_);
        join(stream);
      }
      future_->markCompleted(result());
    } catch (const std::exception&) {
      flight_->comm->releaseStreams();
      future_->setErrorIfNeeded(std::current_exception());
    }
    inCallback = false;
    flight_->comm->cudaFutures -= !started_;
  }

  const void* lane() const override { return started_ ? Work::lane() : endStream_->native_handle(); }

  // Makes `stream` wait for the results.
  void join(const c10::Stream& stream) {
    if (!endStream_) {
      const c10::StreamGuard guard(stream);
      flight_->join(stream);
      flight_->batch.copyBack();
      endOn(stream);
    } else if (stream != *endStream_) {
      end_.block(stream);
    }
    originWaited_ = originWaited_ || stream == origin_;
  }

  // Finishes on `stream`, which is current and already follows the calls and their copies.
  void endOn(const c10::Stream& stream) {
    endStream_ = stream;
    end_.record(stream);
  }

  // Those who use a CUDA future wait for the stream that was current when it was completed.
  void makeFuture() {
    future_ = newFuture();
    future_->markCompleted(result());
  }

  const c10::Stream origin_;
  bool started_ = false;
  uint64_t calls_ = 0;  // The communicator's CUDA calls up to the last of these.
  std::atomic<bool> succeeded_{false};

  // Guarded by mutex_.
  std::optional<c10::Stream> endStream_;  // Where end_ was recorded.
  c10::Event end_{c10::kCUDA};
  bool originWaited_ = false;
  FuturePtr future_;
  bool completesLater_ = false;
};

}  // namespace

void runOnCurrentStream(const Launch& launch, Batch& batch) {
  Comm& comm = *launch.comm;
  const c10::DeviceGuard guard(batch.device());
  const c10::Stream stream = currentStream(batch.device());
  if (!batch.pointToPoint()) awaitCallbacks(comm);
  check(batch.enqueue(comm.handle(), launch.timeout, stream, launch.streams, Interrupter::hook()));
  if (batch.pointToPoint()) joinEarlierReceives(comm, batch, Comm::kAllCalls);
  if (!comm.blockingWait() || isCapturing(stream)) return comm.trapOnFailure(Comm::kAllCalls);

  try {
    const StreamMark end(stream);
    for (const Poller poller; comm.status() == gocclSuccess && !end.reached();) poller.sleep();
  } catch (const std::exception&) {
    comm.trapOnFailure(Comm::kAllCalls);  // After Ctrl-C the calls go on, and so does the program.
    throw;
  }
  reportFailure(comm, comm.failure());
}

WorkPtr startOnStream(const Launch& launch, Batch&& batch, const c10::Stream& side) {
  auto work = c10::make_intrusive<CudaWork>(launch, std::move(batch));
  work->runOn(side, launch);
  return work;
}

WorkPtr startMessages(const Launch& launch, Batch&& batch) {
  auto work = c10::make_intrusive<CudaWork>(launch, std::move(batch));
  work->start(launch.timeout);
  return work;
}

}  // namespace goccl
