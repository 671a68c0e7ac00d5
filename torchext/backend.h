#pragma once

#include <c10/util/FunctionRef.h>

#include <atomic>
#include <memory>
#include <mutex>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "batch.h"
#include "comm.h"
#include "streams.h"
#include "work.h"

namespace goccl {

// torch's process group backend, for CPU and CUDA tensors alike. It only translates.
//
// A call whose options say that it is not asynchronous returns no Work, as NCCL's does. Where torch has renamed a
// method, we override the old name, to which the new one forwards.
class Backend final : public c10d::Backend {
 public:
  using Tensors = std::vector<at::Tensor>;
  using TensorLists = std::vector<Tensors>;

  Backend(c10::intrusive_ptr<c10d::Store> store, int rank, int size, std::chrono::milliseconds timeout,
          std::string name, std::shared_ptr<Comm> comm = nullptr);

  // Makes a backend for some of this one's ranks, which include the caller. The other ranks do not call it.
  c10::intrusive_ptr<Backend> subgroup(c10::intrusive_ptr<c10d::Store> store, const std::vector<int>& ranks,
                                       std::chrono::milliseconds timeout, std::string name);

  const std::string getBackendName() const override { return "goccl"; }
  c10::intrusive_ptr<Options> getBackendOptions() override;
  void setTimeout(std::chrono::milliseconds timeout) override;
  void setSequenceNumberForGroup() override {}  // Every rank starts at 0.
  uint64_t getSequenceNumberForGroup() override { return sequence_; }
  c10d::ErrorType getError() override;
  void enableCollectivesTiming() override {}  // As with Gloo: torch.profiler has the times.
  void abort() override { comm()->abort(); }
  void shutdown() override {
    streams_.startDeferredBarrier(*comm());
    comm()->destroy();
  }

  bool supportsSplitting() const override { return true; }
  c10::intrusive_ptr<c10d::Backend> split(const c10::intrusive_ptr<c10d::Store>& store, const std::vector<int>& ranks,
                                          const c10::intrusive_ptr<Options>& opts) override;
  c10::intrusive_ptr<c10d::Backend> merge(const c10::intrusive_ptr<c10d::Store>& store,
                                          const c10::intrusive_ptr<Options>& opts, const int& rank,
                                          const int& size) override;

  // These let a rank behind NAT reach the job's store.
  void offerAddress(const std::string& address) { check(gocclCommOfferAddress(comm()->handle(), address.c_str())); }
  int tunnel(int rank) {
    int port = 0;
    check(gocclCommTunnel(comm()->handle(), rank, &port));
    return port;
  }

  std::vector<int> failedRanks(bool quorum) { return comm()->failedRanks(quorum); }
  bool supportsShrinking() const override { return true; }
  c10::intrusive_ptr<c10d::Backend> shrink(const std::vector<int64_t>& excluded, int flags,
                                           const c10::intrusive_ptr<Options>& opts) override;
#ifdef C10D_BACKEND_HAS_RECONFIGURE
  bool supportsReconfigure() const override { return true; }
  c10d::ReconfigureHandle get_reconfigure_handle() const override;
  WorkPtr reconfigure(const c10d::ReconfigureOptions& opts) override;
#endif

#ifdef C10D_BACKEND_HAS_WINDOW
  bool supportsWindow() const override { return true; }
  c10::intrusive_ptr<c10d::Window> new_window(const std::optional<at::Tensor>& tensor) override;
#endif

  // These lack `override` because only some releases of torch have them.
  void suspend();
  void resume();
  std::unordered_map<std::string, uint64_t> getMemoryStats();

  // DDP and FSDP2 can take their buffers from here. Only host memory gains by that, and its device has no index.
  bool supportsTensorAlloc(c10::DeviceIndex index) override { return index < 0; }
  at::Tensor allocateTensor(long size, at::TensorOptions options) override;

  bool supportsCoalescing() const override { return true; }
  void startCoalescing() override;
  WorkPtr endCoalescing() override;
  void cancelCoalescing();

  WorkPtr broadcast(Tensors& tensors, const c10d::BroadcastOptions& opts) override;
  WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& opts) override;
  WorkPtr allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& opts) override;
  WorkPtr allreduce_coalesced(Tensors& tensors, const c10d::AllreduceCoalescedOptions& opts) override;
  WorkPtr reduce(Tensors& tensors, const c10d::ReduceOptions& opts) override;

  WorkPtr allgather(TensorLists& outputs, Tensors& inputs, const c10d::AllgatherOptions& opts) override;
  WorkPtr _allgather_base(at::Tensor& output, at::Tensor& input, const c10d::AllgatherOptions& opts) override;
  WorkPtr allgather_coalesced(TensorLists& outputs, Tensors& inputs, const c10d::AllgatherOptions& opts) override;
  WorkPtr allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::AllgatherOptions& opts) override;

  WorkPtr reduce_scatter(Tensors& outputs, TensorLists& inputs, const c10d::ReduceScatterOptions& opts) override;
  WorkPtr _reduce_scatter_base(at::Tensor& output, at::Tensor& input, const c10d::ReduceScatterOptions& opts) override;
  WorkPtr reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::ReduceScatterOptions& opts) override;

  // These are goccl's own.
  WorkPtr quantizedAllreduce(const at::Tensor& tensor, const c10d::ReduceOp& op, bool async, int64_t bits,
                             const std::optional<at::Tensor>& feedback);
  WorkPtr quantizedReduceScatter(const at::Tensor& output, const at::Tensor& input, const c10d::ReduceOp& op,
                                 bool async, int64_t bits, const std::optional<at::Tensor>& feedback);

  WorkPtr gather(TensorLists& outputs, Tensors& inputs, const c10d::GatherOptions& opts) override;
  // This lacks `override` because only some releases of torch have it.
  WorkPtr gather_into_tensor(at::Tensor& output, at::Tensor& input, const c10d::GatherOptions& opts);
  WorkPtr scatter(Tensors& outputs, TensorLists& inputs, const c10d::ScatterOptions& opts) override;

  WorkPtr alltoall(Tensors& outputs, Tensors& inputs, const c10d::AllToAllOptions& opts) override;
  WorkPtr alltoall_base(at::Tensor& output, at::Tensor& input, std::vector<int64_t>& outputRows,
                        std::vector<int64_t>& inputRows, const c10d::AllToAllOptions& opts) override;

  WorkPtr send(Tensors& tensors, int peer, int tag) override;
  WorkPtr recv(Tensors& tensors, int peer, int tag) override;
  WorkPtr recvAnysource(Tensors& tensors, int tag) override;

  WorkPtr barrier(const c10d::BarrierOptions& opts) override;
  void monitoredBarrier(const c10d::BarrierOptions& opts, bool waitAllRanks) override;

 private:
  friend class Window;

  // The part of torch's options that every call has.
  struct Mode {
    Mode(bool async) : async(async) {}
    template <class Opts>
    Mode(const Opts& opts) : async(opts.asyncOp), timeout(opts.timeout) {}

    bool async;
    std::chrono::milliseconds timeout = c10d::kUnsetTimeout;
  };

  // Launches the calls that `fill` adds to a batch, or keeps them for endCoalescing.
  WorkPtr submit(Label label, Mode mode, c10::function_ref<void(Batch&)> fill);
  // Runs or starts a batch. Every call of the backend passes through here.
  WorkPtr launch(Label label, Mode mode, Batch&& batch);
  WorkPtr receive(Label label, Tensors& tensors, int peer, int tag);
  void shareSparsity(const at::Tensor& tensor, Mode mode);
  std::shared_ptr<Comm> comm() const;
  c10::Stream sideStream(c10::Device device);
  c10::intrusive_ptr<c10d::Backend> child(const c10::intrusive_ptr<c10d::Store>& store, const Options& opts,
                                          c10::function_ref<c10::intrusive_ptr<Backend>()> make);

  const c10::intrusive_ptr<c10d::Store> store_;
  const std::string name_;
  const std::chrono::milliseconds initialTimeout_;
  std::shared_ptr<Comm> comm_;  // Reconfiguring replaces it under mutex_, while no call is being made.
  std::atomic<std::chrono::milliseconds> timeout_;
  std::atomic<uint64_t> sequence_{0};  // Counts the launches that contain a collective.
  std::atomic<int> windows_{0};        // Counts the windows made, to give each a tag.
  Streams streams_;

  mutable std::mutex mutex_;         // Guards what follows.
  mutable std::string contact_;      // The reconfigure handle, if one has been given out and not used.
  std::optional<c10::Stream> side_;  // The stream of asynchronous CUDA collectives.
  c10::weak_intrusive_ptr<c10d::Backend> lastChild_{c10::intrusive_ptr<c10d::Backend>()};
};

}  // namespace goccl
