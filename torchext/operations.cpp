// Each of torch's operations, as calls of the C API.
#include <ATen/core/LegacyTypeDispatch.h>

#include "backend.h"
#include "process.h"

namespace goccl {
namespace {

using c10d::OpType;

// Returns the one element of a list. torch's lists date from when one process drove several GPUs.
template <class T>
const T& only(const std::vector<T>& list) {
  if (list.size() != 1) fail("this call takes one tensor, or one list, from each process, not ", list.size());
  return list[0];
}

void checkPaired(size_t outputs, size_t inputs) {
  if (outputs != inputs) fail("there are ", outputs, " outputs for ", inputs, " inputs");
}

void addAllReduce(Batch& batch, const at::Tensor& tensor, const c10d::ReduceOp& op) {
  gocclCall& call = batch.add(gocclAllReduce);
  call.send = call.recv = batch.update(tensor);
  batch.reduceWith(op);
}

void addAllGather(Batch& batch, const at::Tensor& output, const at::Tensor& input) {
  gocclCall& call = batch.add(gocclAllGather);
  call.send = batch.read(input);
  call.recv = batch.write(output);
  batch.produce(output);
}

void addAllGatherToList(Batch& batch, at::TensorList outputs, const at::Tensor& input, int ranks) {
  gocclCall& call = batch.add(gocclAllGather);
  call.send = batch.read(input);
  call.recv = batch.writeEach(outputs, ranks);
  batch.produce(outputs);
}

void addReduceScatter(Batch& batch, const at::Tensor& output, const at::Tensor& input, const c10d::ReduceOp& op) {
  gocclCall& call = batch.add(gocclReduceScatter);
  call.send = batch.read(input);
  call.recv = batch.write(output);
  batch.reduceWith(op);
  batch.produce(output);
}

// The GPU that a barrier names, or else the one that its group was bound to with `device_id=`.
std::optional<int64_t> namedGpu(const c10d::BarrierOptions& opts, std::optional<c10::Device> bound) {
  if (!opts.device_ids.empty()) return opts.device_ids[0];
  const std::optional<c10::Device> device = opts.device ? opts.device : bound;
  if (device && device->is_cuda() && device->has_index()) return device->index();
  return std::nullopt;
}

}  // namespace

WorkPtr Backend::broadcast(Tensors& tensors, const c10d::BroadcastOptions& opts) {
  return submit({OpType::BROADCAST, "goccl:broadcast"}, opts, [&](Batch& batch) {
    gocclCall& call = batch.add(gocclBroadcast, opts.rootRank);
    call.send = call.recv = call.root == rank_ ? batch.read(only(tensors)) : batch.write(only(tensors));
    batch.produce(tensors);
  });
}

WorkPtr Backend::allreduce(Tensors& tensors, const c10d::AllreduceOptions& opts) {
  if (only(tensors).is_sparse()) return allreduce_sparse(tensors, opts);
  return submit({OpType::ALLREDUCE, "goccl:all_reduce"}, opts, [&](Batch& batch) {
    addAllReduce(batch, tensors[0], opts.reduceOp);
    batch.produce(tensors);
  });
}

// Once every rank stores the same indices, the values reduce like a dense tensor, to the same bits.
WorkPtr Backend::allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& opts) {
  const at::Tensor& tensor = only(tensors);
  if (!tensor.is_sparse()) fail("a sparse all-reduce takes a sparse COO tensor, not ", tensor.toString());
  if (opts.reduceOp.op_ != c10d::ReduceOp::SUM && opts.reduceOp.op_ != c10d::ReduceOp::AVG) {
    fail("a sparse all-reduce takes only SUM and AVG");
  }
  const at::AutoDispatchBelowADInplaceOrView noAutograd;
  WorkPtr work;
  postponingSignals([&] {  // A signal must not part these calls, as the other ranks make them all.
    shareSparsity(tensor, opts);
    work = submit({OpType::_ALLREDUCE_SPARSE, "goccl:sparse_all_reduce"}, opts, [&](Batch& batch) {
      // shareSparsity has replaced the values that an earlier call of this batch would reduce.
      for (const at::Tensor& earlier : batch.results()) {
        if (earlier.is_same(tensor)) fail("a batch cannot all-reduce one sparse tensor twice");
      }
      addAllReduce(batch, tensor._values(), opts.reduceOp);
      batch.produce(tensors);
    });
  });
  return work;
}

// Gives the tensor an entry, zero if need be, wherever any rank has one. It blocks: the sizes come from the peers.
void Backend::shareSparsity(const at::Tensor& tensor, Mode mode) {
  mode.async = false;
  const Label label{OpType::ALLGATHER, "goccl:all_gather"};
  const auto exchange = [&](const std::vector<int64_t>& numbers) {
    const at::Tensor mine = at::tensor(numbers, tensor._indices().options());
    const at::Tensor all = mine.new_empty({size_, mine.numel()});
    Batch batch;
    addAllGather(batch, all, mine);
    launch(label, mode, std::move(batch));
    return all.cpu();
  };

  std::vector<int64_t> shape{tensor.sparse_dim()};
  shape.insert(shape.end(), tensor.sizes().begin(), tensor.sizes().end());
  const at::Tensor shapes = exchange(shape);
  for (int rank = 0; rank < size_; ++rank) {
    const at::IntArrayRef theirs(shapes.const_data_ptr<int64_t>() + rank * shape.size(), shape.size());
    if (theirs != at::IntArrayRef(shape)) {
      fail("ranks disagree on the shape of a sparse tensor\n  rank ", rank_, ": ", tensor.sizes(),
           ", sparse_dim=", shape[0], "\n  rank ", rank, ": ", theirs.slice(1), ", sparse_dim=", theirs[0]);
    }
  }

  // The group's earlier calls may write the entries, so read them only now. The exchange above came after those calls.
  const at::Tensor mine = tensor.coalesce();
  const at::Tensor indices = mine._indices(), values = mine._values();
  const at::Tensor counts = exchange({mine._nnz()});

  Tensors allIndices, allValues;
  std::vector<int64_t> valueShape = values.sizes().vec();
  for (int rank = 0; rank < size_; ++rank) {
    const int64_t count = counts.const_data_ptr<int64_t>()[rank];
    valueShape[0] = count;
    allIndices.push_back(indices.new_empty({mine.sparse_dim(), count}));
    allValues.push_back(rank == rank_ ? values : values.new_zeros(valueShape));
  }
  Batch entries;
  addAllGatherToList(entries, allIndices, indices, size_);
  launch(label, mode, std::move(entries));
  tensor.copy_(at::_sparse_coo_tensor_unsafe(at::cat(allIndices, 1), at::cat(allValues), mine.sizes(), mine.options())
                   .coalesce());
}

WorkPtr Backend::allreduce_coalesced(Tensors& tensors, const c10d::AllreduceCoalescedOptions& opts) {
  return submit({OpType::ALLREDUCE_COALESCED, "goccl:all_reduce_coalesced"}, opts, [&](Batch& batch) {
    for (const at::Tensor& tensor : tensors) addAllReduce(batch, tensor, opts.reduceOp);
    batch.produce(tensors);
  });
}

WorkPtr Backend::reduce(Tensors& tensors, const c10d::ReduceOptions& opts) {
  return submit({OpType::REDUCE, "goccl:reduce"}, opts, [&](Batch& batch) {
    gocclCall& call = batch.add(gocclReduce, opts.rootRank);
    call.send = call.recv = call.root == rank_ ? batch.update(only(tensors)) : batch.read(only(tensors));
    batch.reduceWith(opts.reduceOp);
    batch.produce(tensors);
  });
}

WorkPtr Backend::allgather(TensorLists& outputs, Tensors& inputs, const c10d::AllgatherOptions& opts) {
  return submit({OpType::ALLGATHER, "goccl:all_gather"}, opts,
                [&](Batch& batch) { addAllGatherToList(batch, only(outputs), only(inputs), size_); });
}

WorkPtr Backend::_allgather_base(at::Tensor& output, at::Tensor& input, const c10d::AllgatherOptions& opts) {
  return submit({OpType::_ALLGATHER_BASE, "goccl:all_gather"}, opts,
                [&](Batch& batch) { addAllGather(batch, output, input); });
}

// outputs[rank][i] gets that rank's inputs[i].
WorkPtr Backend::allgather_coalesced(TensorLists& outputs, Tensors& inputs, const c10d::AllgatherOptions& opts) {
  return submit({OpType::ALLGATHER_COALESCED, "goccl:all_gather_coalesced"}, opts, [&](Batch& batch) {
    for (const Tensors& list : outputs) checkPaired(list.size(), inputs.size());
    for (size_t i = 0; i < inputs.size(); ++i) {
      Tensors column;
      for (const Tensors& list : outputs) column.push_back(list[i]);
      gocclCall& call = batch.add(gocclAllGather);
      call.send = batch.read(inputs[i]);
      call.recv = batch.writeEach(column, size_);
    }
    for (const Tensors& list : outputs) batch.produce(list);
  });
}

WorkPtr Backend::allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                                 const c10d::AllgatherOptions& opts) {
  return submit({OpType::COALESCED, "goccl:all_gather_coalesced"}, opts, [&](Batch& batch) {
    checkPaired(outputs.size(), inputs.size());
    for (size_t i = 0; i < inputs.size(); ++i) addAllGather(batch, outputs[i], inputs[i]);
  });
}

WorkPtr Backend::reduce_scatter(Tensors& outputs, TensorLists& inputs, const c10d::ReduceScatterOptions& opts) {
  return submit({OpType::REDUCE_SCATTER, "goccl:reduce_scatter"}, opts, [&](Batch& batch) {
    gocclCall& call = batch.add(gocclReduceScatter);
    call.send = batch.readEach(only(inputs), size_);
    call.recv = batch.write(only(outputs));
    batch.reduceWith(opts.reduceOp);
    batch.produce(outputs);
  });
}

WorkPtr Backend::_reduce_scatter_base(at::Tensor& output, at::Tensor& input, const c10d::ReduceScatterOptions& opts) {
  return submit({OpType::_REDUCE_SCATTER_BASE, "goccl:reduce_scatter"}, opts,
                [&](Batch& batch) { addReduceScatter(batch, output, input, opts.reduceOp); });
}

WorkPtr Backend::reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                                 const c10d::ReduceScatterOptions& opts) {
  return submit({OpType::COALESCED, "goccl:reduce_scatter_coalesced"}, opts, [&](Batch& batch) {
    checkPaired(outputs.size(), inputs.size());
    for (size_t i = 0; i < inputs.size(); ++i) addReduceScatter(batch, outputs[i], inputs[i], opts.reduceOp);
  });
}

WorkPtr Backend::quantizedAllreduce(const at::Tensor& tensor, const c10d::ReduceOp& op, bool async, int64_t bits,
                                    const std::optional<at::Tensor>& feedback) {
  return submit({OpType::ALLREDUCE, "goccl:all_reduce"}, async, [&](Batch& batch) {
    addAllReduce(batch, tensor, op);
    batch.quantize(bits, feedback);
    batch.produce(tensor);
  });
}

WorkPtr Backend::quantizedReduceScatter(const at::Tensor& output, const at::Tensor& input, const c10d::ReduceOp& op,
                                        bool async, int64_t bits, const std::optional<at::Tensor>& feedback) {
  return submit({OpType::_REDUCE_SCATTER_BASE, "goccl:reduce_scatter"}, async, [&](Batch& batch) {
    addReduceScatter(batch, output, input, op);
    batch.quantize(bits, feedback);
  });
}

WorkPtr Backend::gather(TensorLists& outputs, Tensors& inputs, const c10d::GatherOptions& opts) {
  return submit({OpType::GATHER, "goccl:gather"}, opts, [&](Batch& batch) {
    gocclCall& call = batch.add(gocclGather, opts.rootRank);
    call.send = batch.read(only(inputs));
    if (call.root != rank_) return;
    call.recv = batch.writeEach(only(outputs), size_);
    batch.produce(outputs[0]);
  });
}

WorkPtr Backend::gather_into_tensor(at::Tensor& output, at::Tensor& input, const c10d::GatherOptions& opts) {
  return submit({OpType::GATHER, "goccl:gather"}, opts, [&](Batch& batch) {
    gocclCall& call = batch.add(gocclGather, opts.rootRank);
    call.send = batch.read(input);
    if (call.root != rank_) return;
    call.recv = batch.write(output);
    batch.produce(output);
  });
}

WorkPtr Backend::scatter(Tensors& outputs, TensorLists& inputs, const c10d::ScatterOptions& opts) {
  return submit({OpType::SCATTER, "goccl:scatter"}, opts, [&](Batch& batch) {
    gocclCall& call = batch.add(gocclScatter, opts.rootRank);
    if (call.root == rank_) call.send = batch.readEach(only(inputs), size_);
    call.recv = batch.write(only(outputs));
    batch.produce(outputs);
  });
}

WorkPtr Backend::alltoall(Tensors& outputs, Tensors& inputs, const c10d::AllToAllOptions& opts) {
  return submit({OpType::ALLTOALL, "goccl:all_to_all"}, opts, [&](Batch& batch) {
    gocclCall& call = batch.add(gocclAllToAll);
    call.send = batch.readEach(inputs, size_);
    call.recv = batch.writeEach(outputs, size_);
    batch.produce(outputs);
  });
}

WorkPtr Backend::alltoall_base(at::Tensor& output, at::Tensor& input, std::vector<int64_t>& outputRows,
                               std::vector<int64_t>& inputRows, const c10d::AllToAllOptions& opts) {
  return submit({OpType::ALLTOALL_BASE, "goccl:all_to_all"}, opts, [&](Batch& batch) {
    gocclCall& call = batch.add(gocclAllToAll);
    call.send = batch.split(batch.read(input), input, inputRows, size_);
    call.recv = batch.split(batch.write(output), output, outputRows, size_);
    batch.produce(output);
  });
}

WorkPtr Backend::send(Tensors& tensors, int peer, int tag) {
  return submit({OpType::SEND, "goccl:send"}, true, [&](Batch& batch) {
    gocclCall& call = batch.add(gocclSend, peer);
    call.tag = tag;
    call.send = batch.read(only(tensors));
    batch.produce(tensors);
  });
}

WorkPtr Backend::recv(Tensors& tensors, int peer, int tag) {
  if (peer == GOCCL_ANY_RANK) fail("there is no rank ", peer);
  return receive({OpType::RECV, "goccl:recv"}, tensors, peer, tag);
}

WorkPtr Backend::recvAnysource(Tensors& tensors, int tag) {
  return receive({OpType::RECVANYSOURCE, "goccl:recvAnySource"}, tensors, GOCCL_ANY_RANK, tag);
}

WorkPtr Backend::receive(Label label, Tensors& tensors, int peer, int tag) {
  return submit(label, true, [&](Batch& batch) {
    gocclCall& call = batch.add(gocclRecv, peer);
    call.tag = tag;
    call.recv = batch.write(only(tensors));
    batch.produce(tensors);
  });
}

// A barrier runs on the host, whatever device torch names, so it needs no CUDA context and ranks cannot disagree on the
// device. A rank that uses a GPU enters the barrier only when its streams have finished their work, so no rank leaves
// before every rank's streams have.
WorkPtr Backend::barrier(const c10d::BarrierOptions& opts) {
  std::unique_lock lock(mutex_);
  const std::optional<c10::Stream> side = side_;
  lock.unlock();
  return submit({OpType::BARRIER, "goccl:barrier"}, opts, [&](Batch& batch) {
    batch.add(gocclBarrier);
    const double timeout = std::max(seconds(opts.timeout), 0.0);
    batch.readyToStart = streams_.barrierCondition(namedGpu(opts, getBoundDeviceId()), side, comm_, timeout);
  });
}

// This can be an ordinary barrier, because any barrier that times out names the ranks that it waited for. As with Gloo,
// it does not wait for the GPU.
void Backend::monitoredBarrier(const c10d::BarrierOptions& opts, bool /*waitAllRanks*/) {
  Mode mode(false);
  mode.timeout = opts.timeout.count() == 0 ? std::chrono::milliseconds(1) : opts.timeout;
  submit({OpType::BARRIER, "goccl:barrier"}, mode, [](Batch& batch) { batch.add(gocclBarrier); });
}

}  // namespace goccl
