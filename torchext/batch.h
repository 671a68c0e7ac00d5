#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/SmallVector.h>
#include <goccl.h>

#include <forward_list>
#include <optional>
#include <torch/csrc/distributed/c10d/Types.hpp>
#include <utility>
#include <vector>

#include "streams.h"

namespace goccl {

// A group of calls on one device, translated from tensors. It keeps alive all that the calls point to.
//
// A non-contiguous tensor gets a contiguous staging tensor, which the call works on instead. The copies to and from it
// are part of the call, so they see the results of the group's earlier calls and are seen by its later ones. On the CPU
// the core makes the copies. On CUDA they are enqueued on the call's stream.
class Batch {
 public:
  // Adds a call. The methods that follow describe the call that was added last.
  gocclCall& add(gocclKind kind, int64_t root = 0);
  // Adds a call that has no tensor to tell its device by.
  gocclCall& addOn(c10::Device device, gocclKind kind, int64_t root);

  gocclBuffer read(const at::Tensor& tensor) { return use(tensor, true, false); }
  gocclBuffer write(const at::Tensor& tensor) { return use(tensor, false, true); }
  gocclBuffer update(const at::Tensor& tensor) { return use(tensor, true, true); }

  // These return a buffer that has a block for each of `ranks` ranks.
  gocclBuffer readEach(at::TensorList tensors, int ranks) { return useEach(tensors, ranks, false); }
  gocclBuffer writeEach(at::TensorList tensors, int ranks) { return useEach(tensors, ranks, true); }

  // Splits `whole`, the buffer of `tensor`, into blocks along the first dimension. Empty `rows` means equal blocks.
  gocclBuffer split(const gocclBuffer& whole, const at::Tensor& tensor, at::IntArrayRef rows, int ranks);

  // Sets the reduction operator. Call it after the call's buffers have been added.
  void reduceWith(const c10d::ReduceOp& op);

  // Makes a reduction send so many bits a value. Call it after reduceWith.
  void quantize(int64_t bits, const std::optional<at::Tensor>& feedback);

  // Adds to what Work.result() gives.
  void produce(at::TensorList tensors) { results_.append(tensors.begin(), tensors.end()); }

  // Runs calls on CPU tensors to their end.
  gocclResult runOnHost(gocclComm comm, double timeout, gocclInterrupt interrupt);

  // Enqueues calls on CUDA tensors, with their copies, on `stream`. That must be the current stream.
  gocclResult enqueue(gocclComm comm, double timeout, const c10::Stream& stream, Streams& streams,
                      gocclInterrupt interrupt = {});

  // Starts the calls. On CUDA they follow `stream`, which must be current, and copyBack must follow their end.
  gocclResult start(gocclComm comm, double timeout, void* stream, gocclWork& work);

  // Enqueues the copies from CUDA staging tensors to their tensors on the current stream.
  void copyBack() const { copyBack(uses_); }

  // Keeps the caching allocator from reusing any of the memory before `stream` has done its present work.
  void recordOn(const c10::Stream& stream) const;

  bool empty() const { return calls_.empty(); }
  size_t size() const { return calls_.size(); }
  bool pointToPoint() const;
  bool copiesBack() const;
  std::vector<Source> sources() const;  // The peer and tag of each receive.
  c10::Device device() const { return device_.value_or(c10::kCPU); }
  at::TensorList results() const { return results_; }

  // The tensors whose shapes the profiler shows: the inputs or, as in a receive that has none, the outputs.
  std::vector<at::Tensor> profiled() const;

  // If this is set, calls on CPU tensors must not start until it returns true.
  StartCondition readyToStart;

 private:
  // One tensor of one call.
  struct Use {
    at::Tensor tensor;
    at::Tensor staging;  // Undefined if the call works on the tensor itself.
    size_t call;         // Its index in calls_.
    bool reads, writes;
    bool isFactor = false;
    gocclBuffer* block = nullptr;  // Its place in the call's list, if it is one of a list.
  };

  gocclBuffer use(const at::Tensor& tensor, bool reads, bool writes);
  gocclBuffer useEach(at::TensorList tensors, int ranks, bool writes);
  gocclBuffer keepList(std::vector<gocclBuffer> blocks);

  // Fills in what the calls share, and returns them for gocclRun or gocclStart. On CUDA it enqueues the copies to the
  // staging tensors on the current stream.
  c10::ArrayRef<gocclCall> prepare(gocclComm comm, double timeout, void* stream, gocclInterrupt interrupt = {});

  void addStaging(Use& use);
  bool stageInputs();
  bool callsShareStaging() const;
  gocclResult enqueueOnce(gocclComm comm, double timeout, const c10::Stream& stream, gocclInterrupt interrupt);
  void setCommonFields(gocclComm comm, double timeout, void* stream, gocclInterrupt interrupt);
  void describeViews();
  static void copyIn(c10::ArrayRef<Use> uses);
  static void copyBack(c10::ArrayRef<Use> uses);

  c10::SmallVector<gocclCall, 1> calls_;
  std::optional<c10::Device> device_;
  c10::SmallVector<Use, 2> uses_;  // In the order of their calls.
  c10::SmallVector<at::Tensor, 2> results_;
  bool hasStaging_ = false;
  size_t enqueued_ = 0;  // Calls that the core has taken, where they are enqueued one at a time.
  std::vector<gocclView> views_;
  std::forward_list<std::vector<gocclBuffer>> lists_;
  std::forward_list<double> factors_;
};

}  // namespace goccl
