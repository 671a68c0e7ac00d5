// Runs batches of CUDA tensors. comm.h explains what a failed call does to its stream.
#include <c10/core/DeviceGuard.h>
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>

#include "async_op.h"

namespace goccl {
namespace {

// Throws `error`, if there is one. The program then knows not to use the outputs, so their streams are released.
void reportFailure(const Comm& comm, const std::exception_ptr& error) {
  if (!error) return;
  comm.releaseStreams();
  std::rethrow_exception(error);
}

thread_local bool inCallback = false;

// Waits until the callbacks of earlier futures have run. Under a blocking wait they run on another thread. They may
// make collectives, as PowerSGD's do, and on every rank those must come before this thread's next one.
void awaitCallbacks(const Comm& comm) {
  if (inCallback || comm.cudaFutures == 0) return;
  for (const Poller poller; comm.cudaFutures > 0;) poller.sleep();
}

// Waits for the staging copies of earlier receives from the batch's sources. Receives with one peer and tag are matched
// in order, so a program may wait only for the last one. The core keeps that order, but knows nothing of the staging
// copies. `calls` is the communicator's count of CUDA calls, including the batch's.
void joinEarlierReceives(Comm& comm, const Batch& batch, uint64_t calls) {
  if (comm.copiedReceives.empty() || isCapturing(currentStream(batch.device()))) return;
  for (const Source& source : batch.sources()) {
    for (const WorkPtr& earlier : comm.copiedReceives.takeBefore(source, calls)) earlier->wait();
  }
}

// The Work of asynchronous calls on CUDA tensors. runOn enqueues collectives on a side stream. start hands sends and
// receives to the core, and no stream waits for them until join.
//
// Nothing here asks CUDA about progress unless the caller does, so all of it can be captured in a graph.
class CudaWork final : public Work {
 public:
  CudaWork(const Launch& launch, Batch&& batch)
      : Work(launch, std::move(batch)), origin_(currentStream(op_->batch.device())) {
    ++op_->comm->cudaWorks;
  }

  void runOn(const c10::Stream& side, const Launch& launch) {
    awaitCallbacks(*op_->comm);
    c10::Event inputsReady(c10::kCUDA);
    inputsReady.record(origin_);
    inputsReady.block(side);
    const c10::StreamGuard guard(side);
    try {
      check(op_->batch.enqueue(op_->comm->handle(), launch.timeout, side, launch.streams));
    } catch (const std::exception&) {
      end_.record(side);  // A capture cannot end until the side stream has rejoined it.
      end_.block(origin_);
      throw;
    }
    endOn(side);
    calls_ = op_->comm->cudaCalls();
    if (!waitsOnHost(side)) makeFuture();  // Do it now, while these calls are the side stream's last work.
    endProfile();
  }

  void start(double timeout) {
    const c10::DeviceGuard guard(origin_.device());
    op_->start(timeout, origin_.native_handle());
    started_ = true;
    calls_ = op_->comm->cudaCalls();
    if (op_->batch.copiesBack() && !isCapturing(origin_)) copyBackInBackground();
    endProfile();
  }

  // torch's allocator reuses freed memory in the order of the stream that issued the calls. If that stream has not
  // waited for the calls, the memory must be protected until they end.
  ~CudaWork() override {
    --op_->comm->cudaWorks;
    try {
      if (originWaited_ || op_->comm->inherited()) return;
      if (endStream_) {
        op_->batch.recordOn(*endStream_);
        // Nobody can wait for the calls any more, but the program can still synchronise the GPU and read.
        if (!exception()) trapOnFailure();
      } else if (started_) {
        keepUntilEnded(op_, [] {});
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
    return op_->error() ? op_->error() : op_->comm->failure();
  }

  void synchronize() override {
    if (started_) joinEarlierReceives(*op_->comm, op_->batch, calls_);
    try {
      const std::lock_guard lock(mutex_);
      join(currentStream(origin_.device()));
      trapOnFailure();
    } catch (const c10::DistBackendError&) {
      reportFailure(*op_->comm, std::current_exception());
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
    reportFailure(*op_->comm, exception());
    synchronize();
    return true;
  }

  FuturePtr getFuture() override {
    if (const std::exception_ptr error = exception()) {
      if (op_->comm->blockingWait()) op_->comm->releaseStreams();  // Otherwise the program may never look.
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
  bool waitsOnHost(const c10::Stream& stream) const { return op_->comm->blockingWait() && !isCapturing(stream); }

  c10::Stream poolStream() const {
    return c10::impl::VirtualGuardImpl(c10::kCUDA).getStreamFromGlobalPool(origin_.device());
  }

  // Makes the calls trap if they fail. Call it once the program can queue GPU work after them.
  void trapOnFailure() const {
    if (!succeeded_) op_->comm->trapOnFailure(calls_);
  }

  // Copies received data out of staging tensors without waiting for the program to ask. A receive into a contiguous
  // tensor arrives whether or not the program waits for it, so one into a non-contiguous tensor must too.
  void copyBackInBackground() {
    const auto self = c10::intrusive_ptr<CudaWork>::reclaim_copy(this);
    const auto copied = [self, stream = poolStream()](double limit) {
      const c10::StreamGuard guard(stream);
      return self->op_->await(limit) && self->hasEnded();
    };
    if (op_->batch.size() > 1) return watch({nullptr, copied, [] {}});  // Its other calls may end much later.
    const Source source = op_->batch.sources().front();
    op_->comm->copiedReceives.add(source, calls_, this);
    watch({nullptr, copied, [self, source] { self->op_->comm->copiedReceives.remove(source, self->calls_); }});
  }

  // Reports whether the calls have ended, with or without an error.
  bool hasEnded() {
    if (exception()) return true;
    const c10::DeviceGuard guard(origin_.device());
    const std::lock_guard lock(mutex_);
    if (!endStream_) {
      if (!op_->await(0)) return false;
      if (op_->error()) return true;
      join(currentStream(origin_.device()));  // The results may still be in staging tensors.
    }
    if (!end_.query()) return false;
    // A failure is recorded before anything releases the stream.
    succeeded_ = succeeded_ || op_->comm->status() == gocclSuccess;
    return true;
  }

  // Keeps the current stream from running past calls that have failed.
  void holdCurrentStream() {
    try {
      const std::lock_guard lock(mutex_);
      join(currentStream(origin_.device()));
    } catch (const c10::DistBackendError&) {
      // The core holds the stream of a join that fails.
    }
  }

  // Only futures that the host waits for use this. They give the program the failure, so it releases the streams.
  bool awaitEnd(double limit) override {
    try {
      if (started_ && !Work::awaitEnd(limit)) return false;
      for (const Poller poller; !started_ && !hasEnded(); poller.sleep()) {
        if (poller.elapsed() >= limit) return false;
      }
    } catch (const c10::Error&) {
      op_->comm->interrupt();  // The GPU has failed, so the calls will never end.
    }
    if (exception()) op_->comm->releaseStreams();
    return true;
  }

  // Makes a future that completes only when the calls have ended, so that waiting for it blocks the host. DDP does
  // that.
  void completeLater() {
    future_ = newFuture();
    completesLater_ = true;
    op_->comm->cudaFutures += !started_;
    const auto self = c10::intrusive_ptr<CudaWork>::reclaim_copy(this);
    watch({queue(), [self](double limit) { return self->awaitEnd(limit); }, [self] { self->completeFuture(); }});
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
      op_->comm->releaseStreams();
      future_->setErrorIfNeeded(std::current_exception());
    }
    inCallback = false;
    op_->comm->cudaFutures -= !started_;
  }

  const void* queue() const override { return started_ ? Work::queue() : endStream_->native_handle(); }

  // Makes `stream` wait for the results.
  void join(const c10::Stream& stream) {
    if (!endStream_) {
      const c10::StreamGuard guard(stream);
      op_->join(stream);
      op_->batch.copyBack();
      endOn(stream);
    } else if (stream != *endStream_) {
      end_.block(stream);
    }
    originWaited_ = originWaited_ || stream == origin_;
  }

  // Records the end of the calls on `stream`, which is current and already waits for them and their copies.
  void endOn(const c10::Stream& stream) {
    endStream_ = stream;
    end_.record(stream);
  }

  // Makes a completed future. Its users' streams will wait for the stream that is current now.
  void makeFuture() {
    future_ = newFuture();
    future_->markCompleted(result());
  }

  const c10::Stream origin_;  // The stream that was current when the program made the calls.
  bool started_ = false;      // Whether the calls went through start, and not runOn.
  uint64_t calls_ = 0;        // The communicator's CUDA calls up to the last of these.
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
