#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/SmallVector.h>
#include <goccl.h>

#include <forward_list>
#include <optional>
#include <torch/csrc/distributed/c10d/Types.hpp>
#include <utility>
#include <vector>

namespace goccl {

// A group of calls on one device, translated from tensors. It keeps alive all that the calls point to. A tensor that
// is not one run of memory is replaced by a contiguous stand-in.
class Batch {
 public:
  enum class Inputs { inPlace, copied };
  explicit Batch(Inputs inputs = Inputs::inPlace) : copiesInputs_(inputs == Inputs::copied) {}

  // Adds a call. The methods below describe the latest one.
  gocclCall& add(gocclKind kind, int64_t root = 0);
  // For a call that has no tensor.
  gocclCall& addOn(c10::Device device, gocclKind kind, int64_t root);

  gocclBuffer read(const at::Tensor& tensor) { return use(tensor, true, false); }
  gocclBuffer write(const at::Tensor& tensor) { return use(tensor, false, true); }
  gocclBuffer update(const at::Tensor& tensor) { return use(tensor, true, true); }

  // Buffers with a block for each of `ranks` ranks.
  gocclBuffer readEach(at::TensorList tensors, int ranks) { return useEach(tensors, ranks, false); }
  gocclBuffer writeEach(at::TensorList tensors, int ranks) { return useEach(tensors, ranks, true); }

  // Cuts `whole`, the buffer of `tensor`, along the first dimension. No `rows` means equal blocks.
  gocclBuffer cut(const gocclBuffer& whole, const at::Tensor& tensor, at::IntArrayRef rows, int ranks);

  // Sets the operator. The buffers come first.
  void reduceWith(const c10d::ReduceOp& op);

  // Adds to what Work.result() gives.
  void produce(at::TensorList tensors) { results_.append(tensors.begin(), tensors.end()); }

  // Fills in what the calls share, and returns them for gocclRun or gocclStart.
  c10::ArrayRef<gocclCall> seal(gocclComm comm, double timeout, void* stream, gocclInterrupt interrupt = {});

  // Copies the stand-ins to their tensors; on CUDA, on the current stream.
  void copyBack() const;

  // Keeps the caching allocator from reusing any of the memory before `stream` has done its present work.
  void recordOn(const c10::Stream& stream) const;

  bool empty() const { return calls_.empty(); }
  bool pointToPoint() const;
  c10::Device device() const { return device_.value_or(c10::kCPU); }
  at::TensorList results() const { return results_; }

  // The tensors whose shapes the profiler shows. A receive has only an output.
  at::TensorList profiled() const { return inputs_.empty() ? outputs_ : inputs_; }

 private:
  gocclBuffer use(const at::Tensor& tensor, bool reads, bool writes);
  gocclBuffer useEach(at::TensorList tensors, int ranks, bool writes);
  gocclBuffer keep(std::vector<gocclBuffer> blocks);

  bool copiesInputs_;
  c10::SmallVector<gocclCall, 1> calls_;
  std::optional<c10::Device> device_;
  c10::SmallVector<at::Tensor, 2> inputs_, outputs_, results_;
  std::vector<std::pair<at::Tensor, at::Tensor>> standIns_;  // An output, and where the call writes it.
  std::forward_list<std::vector<gocclBuffer>> lists_;
  std::forward_list<double> factors_;
};

}  // namespace goccl
