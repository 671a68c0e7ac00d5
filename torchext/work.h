// The ways to run a batch: blocking or not, on the CPU or on CUDA.
#pragma once

#include <memory>
#include <torch/csrc/distributed/c10d/Work.hpp>

#include "batch.h"
#include "comm.h"

namespace goccl {

using WorkPtr = c10::intrusive_ptr<c10d::Work>;

// The type and name under which torch shows a batch.
struct Label {
  c10d::OpType type;
  const char* title;  // For the profiler.
};

// What a batch needs from its backend in order to run.
struct Launch {
  const std::shared_ptr<Comm>& comm;
  Streams& streams;
  Label label;
  int rank;
  uint64_t sequence;
  double timeout;  // Seconds; 0 takes the communicator's.
};

// On the CPU the batch is complete on return. On CUDA it is enqueued on the current stream. Call it under
// postponingSignals.
void run(const Launch& launch, Batch& batch);

// The CUDA half of run. Under a blocking wait it returns only when the calls have ended.
void runOnCurrentStream(const Launch& launch, Batch& batch);

// Starts a batch of CPU tensors. If the batch is not ready to start, it starts in the background once it is.
WorkPtr startOnHost(const Launch& launch, Batch&& batch);

// Enqueues a batch on `side`, after the current stream's work.
WorkPtr startOnStream(const Launch& launch, Batch&& batch, const c10::Stream& side);

// Starts CUDA sends and receives. No stream waits for them before Work.wait(): a wait could block, in the GPU's
// queue, the very call that would release it.
WorkPtr startMessages(const Launch& launch, Batch&& batch);

}  // namespace goccl
