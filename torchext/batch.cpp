#include "batch.h"

#include <ATen/EmptyTensor.h>
#include <ATen/MemoryOverlap.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/empty.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <algorithm>
#include <unordered_map>

#include "process.h"

namespace goccl {
namespace {

std::optional<gocclType> typeOf(at::ScalarType type) {
  switch (type) {
      // clang-format off
    case at::kChar: return gocclInt8;
    case at::kByte: return gocclUint8;
    case at::kShort: return gocclInt16;
    case at::kUInt16: return gocclUint16;
    case at::kInt: return gocclInt32;
    case at::kUInt32: return gocclUint32;
    case at::kLong: return gocclInt64;
    case at::kUInt64: return gocclUint64;
    case at::kFloat8_e4m3fn: return gocclFloat8E4M3;
    case at::kFloat8_e5m2: return gocclFloat8E5M2;
    case at::kHalf: return gocclFloat16;
    case at::kBFloat16: return gocclBFloat16;
    case at::kFloat: return gocclFloat32;
    case at::kDouble: return gocclFloat64;
    case at::kComplexFloat: return gocclComplex64;
    case at::kComplexDouble: return gocclComplex128;
    case at::kBool: return gocclBool;
    default: return std::nullopt;
      // clang-format on
  }
}

gocclOp operatorOf(c10d::ReduceOp::RedOpType op) {
  switch (op) {
      // clang-format off
    case c10d::ReduceOp::SUM: return gocclSum;
    case c10d::ReduceOp::AVG: return gocclAverage;
    case c10d::ReduceOp::PRODUCT: return gocclProduct;
    case c10d::ReduceOp::MIN: return gocclMin;
    case c10d::ReduceOp::MAX: return gocclMax;
    case c10d::ReduceOp::BAND: return gocclBitAnd;
    case c10d::ReduceOp::BOR: return gocclBitOr;
    case c10d::ReduceOp::BXOR: return gocclBitXor;
    case c10d::ReduceOp::PREMUL_SUM: return gocclPreMulSum;
    default: fail("ReduceOp ", static_cast<int>(op), " is not an operator");
      // clang-format on
  }
}

bool reduces(gocclKind kind) { return kind == gocclAllReduce || kind == gocclReduce || kind == gocclReduceScatter; }

// Whether the operation's input and output are different tensors.
bool hasSeparateOutput(gocclKind kind) {
  return kind == gocclAllGather || kind == gocclReduceScatter || kind == gocclAllToAll || kind == gocclGather ||
         kind == gocclScatter;
}

void* addressOf(const at::Tensor& tensor, bool writes) {
  return writes ? tensor.mutable_data_ptr() : const_cast<void*>(tensor.const_data_ptr());
}

// Refuses a tensor that is larger than its storage. FSDP, for one, frees the storage of tensors that it keeps.
void checkStorage(const at::Tensor& tensor) {
  if (tensor.numel() == 0) return;
  const size_t needed = tensor.is_contiguous()
                            ? (tensor.storage_offset() + tensor.numel()) * tensor.itemsize()
                            : at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize(),
                                                               tensor.storage_offset());
  if (tensor.storage().nbytes() < needed) {
    fail("a tensor of ", tensor.numel(), " elements has a storage of only ", tensor.storage().nbytes(), " bytes");
  }
}

// Describes a CPU tensor and its staging tensor, so that the core can copy between them.
gocclView viewOf(const at::Tensor& tensor, const at::Tensor& staging, bool reads, bool writes) {
  const int size = static_cast<int>(tensor.itemsize());
  gocclView view{};
  view.data = addressOf(tensor, writes);
  view.packed = staging.mutable_data_ptr();
  view.shape = tensor.sizes().data();
  view.strides = tensor.strides().data();
  view.dimensions = static_cast<int>(tensor.dim());
  view.elementSize = size;
  view.input = reads;
  view.output = writes;

  // torch negates and conjugates lazily. The sign of a float is the top bit of its last byte, and a complex number is
  // its real part followed by its imaginary part.
  constexpr uint8_t kSign = 0x80;
  if (tensor.is_neg() != tensor.is_conj()) view.invert[size - 1] = kSign;
  if (tensor.is_neg() && tensor.is_complex()) view.invert[size / 2 - 1] = kSign;
  return view;
}

}  // namespace

gocclCall& Batch::add(gocclKind kind, int64_t root) {
  gocclCall& call = calls_.emplace_back(gocclCall{});
  call.structSize = sizeof call;
  call.kind = kind;
  call.root = static_cast<int>(root);
  if (call.root != root) fail("there is no rank ", root);
  return call;
}

gocclCall& Batch::addOn(c10::Device device, gocclKind kind, int64_t root) {
  if (device_.value_or(device) != device) fail("one call cannot use both ", *device_, " and ", device);
  device_ = device;
  gocclCall& call = add(kind, root);
  call.send.memory = device.is_cuda() ? gocclCudaMemory : gocclHostMemory;
  return call;
}

gocclBuffer Batch::use(const at::Tensor& tensor, bool reads, bool writes) {
  if (tensor.layout() != at::kStrided || tensor.is_nested() || tensor.is_quantized()) {
    fail("this call takes dense tensors, not ", tensor.is_nested() ? "a nested one" : tensor.toString());
  }
  const c10::Device device = tensor.device();
  if (!device.is_cpu() && !device.is_cuda()) fail("tensors must be on the CPU or a CUDA device, not on ", device);
  if (device_.value_or(device) != device) fail("one call cannot use tensors on both ", *device_, " and ", device);
  device_ = device;

  // A type that goccl does not know can still be moved, as bytes.
  const std::optional<gocclType> type = typeOf(tensor.scalar_type());
  if (!type && reduces(calls_.back().kind)) fail("cannot reduce tensors of type ", tensor.scalar_type());

  checkStorage(tensor);
  if (tensor.is_neg() && !tensor.is_floating_point() && !tensor.is_complex()) {
    fail("cannot use a negated view of ", tensor.scalar_type(), " elements. Call resolve_neg() first.");
  }
  const bool direct = tensor.is_contiguous() && !tensor.is_conj() && !tensor.is_neg();
  if (!direct && writes && at::has_internal_overlap(tensor) == at::MemOverlap::Yes) {
    fail("cannot write to a tensor whose elements share memory, as those of an expanded one do. Clone it first.");
  }

  Use& use = uses_.emplace_back(Use{tensor, {}, calls_.size() - 1, reads, writes});
  if (!direct) addStaging(use);
  return {addressOf(direct ? tensor : use.staging, writes),
          type ? tensor.numel() : static_cast<int64_t>(tensor.nbytes()), nullptr, type.value_or(gocclUint8),
          device.is_cuda() ? gocclCudaMemory : gocclHostMemory};
}

void Batch::addStaging(Use& use) {
  const at::AutoDispatchBelowADInplaceOrView noAutograd;
  // The copies are made later, when the program may have given its own tensor another shape.
  use.tensor = use.tensor.alias();
  use.staging = at::empty(use.tensor.sizes(), use.tensor.options());
  hasStaging_ = true;
}

gocclBuffer Batch::useEach(at::TensorList tensors, int ranks, bool writes) {
  if (std::ssize(tensors) != ranks) {
    fail("the ", writes ? "output" : "input", " list has ", tensors.size(), " tensors for ", ranks, " ranks");
  }
  std::vector<gocclBuffer> blocks(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    blocks[rank] = use(tensors[rank], !writes, writes);
    uses_.back().block = &blocks[rank];  // Moving the vector leaves its elements where they are.
  }
  return keepList(std::move(blocks));
}

gocclBuffer Batch::split(const gocclBuffer& whole, const at::Tensor& tensor, at::IntArrayRef rows, int ranks) {
  if (tensor.dim() == 0) fail("cannot split a tensor of no dimensions among ranks");
  const int64_t total = tensor.size(0);
  if (rows.empty() && total % ranks != 0) fail("cannot split ", total, " rows equally among ", ranks, " ranks");
  if (rows.empty()) return whole;
  if (std::ssize(rows) != ranks) fail("there are ", rows.size(), " split sizes for ", ranks, " ranks");

  const int64_t rowCount = total > 0 ? whole.count / total : 0;
  const int64_t rowBytes = total > 0 ? static_cast<int64_t>(tensor.nbytes()) / total : 0;
  std::vector<gocclBuffer> blocks(ranks, whole);
  int64_t row = 0;
  int rank = 0;
  for (; rank < ranks && rows[rank] >= 0 && rows[rank] <= total - row; ++rank) {
    blocks[rank].data = static_cast<char*>(whole.data) + row * rowBytes;
    blocks[rank].count = rows[rank] * rowCount;
    row += rows[rank];
  }
  if (rank < ranks || row != total) fail("the split sizes ", rows, " do not divide the tensor's ", total, " rows");
  return keepList(std::move(blocks));
}

gocclBuffer Batch::keepList(std::vector<gocclBuffer> blocks) {
  const std::vector<gocclBuffer>& list = lists_.emplace_front(std::move(blocks));
  return {nullptr, std::ssize(list), list.data(), list[0].type, list[0].memory};
}

void Batch::reduceWith(const c10d::ReduceOp& op) {
  gocclCall& call = calls_.back();
  call.op = operatorOf(op.op_);
  if (call.op != gocclPreMulSum) return;

  const auto* supplement = static_cast<const c10d::NCCLPreMulSumSupplement*>(op.supplement_.get());
  if (!supplement) fail("PREMUL_SUM needs a factor");
  const at::Tensor& factor = supplement->tensor_factor;
  const at::ScalarType type = uses_.back().tensor.scalar_type();
  if (factor.defined() && factor.device() == device() && (factor.is_cuda() || factor.scalar_type() == type)) {
    // A factor on the GPU is read there, when the call runs. A factor on the CPU is read at once, before any staging
    // copy, so it must not need one.
    call.scale = read(factor.to(type).resolve_conj().resolve_neg());
    uses_.back().isFactor = true;
  } else {
    double& value = factors_.emplace_front(factor.defined() ? factor.item().toDouble() : supplement->double_factor);
    call.scale = {&value, 1, nullptr, gocclFloat64, gocclHostMemory};
  }
}

void Batch::quantize(int64_t bits, const std::optional<at::Tensor>& feedback) {
  calls_.back().bits = bits;
  if (feedback) calls_.back().feedback = update(*feedback);
}

gocclResult Batch::runOnHost(gocclComm comm, double timeout, gocclInterrupt interrupt) {
  const auto calls = prepare(comm, timeout, nullptr, interrupt);
  const gocclResult result = gocclRun(calls.data(), calls.size());
  if (result != gocclInvalidArgument) return result;
  const bool canRetry = stageInputs();
  return canRetry ? runOnHost(comm, timeout, interrupt) : result;
}

gocclResult Batch::start(gocclComm comm, double timeout, void* stream, gocclWork& work) {
  const auto calls = prepare(comm, timeout, stream);
  const gocclResult result = gocclStart(calls.data(), calls.size(), &work);
  if (result != gocclInvalidArgument) return result;
  const bool canRetry = stageInputs();
  return canRetry ? start(comm, timeout, stream, work) : result;
}

gocclResult Batch::enqueue(gocclComm comm, double timeout, const c10::Stream& stream, Streams& streams,
                           gocclInterrupt interrupt) {
  if (!pointToPoint()) streams.order(stream, hasStaging_);
  const gocclResult result = enqueueOnce(comm, timeout, stream, interrupt);
  if (result != gocclInvalidArgument) return result;
  const bool canRetry = stageInputs();
  return canRetry ? enqueue(comm, timeout, stream, streams, interrupt) : result;
}

// Enqueues the calls that an earlier attempt has not.
gocclResult Batch::enqueueOnce(gocclComm comm, double timeout, const c10::Stream& stream, gocclInterrupt interrupt) {
  setCommonFields(comm, timeout, stream.native_handle(), interrupt);

  // The staging copies can only go before and after a gocclRun. So if one call's copies touch memory that another call
  // uses, each call needs a gocclRun of its own.
  const bool singly = hasStaging_ && callsShareStaging();
  if (singly && std::any_of(calls_.begin(), calls_.end(), [](const gocclCall& c) { return c.kind >= gocclSend; })) {
    fail(
        "a batch with both messages and collectives cannot use a non-contiguous CUDA tensor's memory in two of its "
        "collectives. Make them in separate batches.");
  }
  const auto firstUseOf = [&](size_t call) {
    return std::partition_point(uses_.begin(), uses_.end(), [&](const Use& use) { return use.call < call; });
  };
  while (enqueued_ < calls_.size()) {
    const size_t count = singly ? 1 : calls_.size() - enqueued_;
    const c10::ArrayRef<Use> uses(firstUseOf(enqueued_), firstUseOf(enqueued_ + count));
    copyIn(uses);
    const gocclResult result = gocclRun(&calls_[enqueued_], count);
    if (result != gocclSuccess) return result;
    copyBack(uses);
    enqueued_ += count;
  }
  return gocclSuccess;
}

// Reports whether several collectives use one storage that is both staged and written.
bool Batch::callsShareStaging() const {
  struct Users {
    size_t first;
    bool several = false, staging = false, written = false;
  };
  std::unordered_map<const void*, Users> storages;
  for (const Use& use : uses_) {
    if (calls_[use.call].kind >= gocclSend) continue;  // Sends and receives have no order to keep.
    Users& users = storages.try_emplace(use.tensor.storage().data(), Users{use.call}).first->second;
    users.several |= use.call != users.first;
    users.staging |= use.staging.defined();
    users.written |= use.writes;
    if (users.several && users.staging && users.written) return true;
  }
  return false;
}

// Gives a staging tensor to each input that has none, and reports whether there was such an input. Gloo accepts an
// input that overlaps its output without being in place, but the core refuses it and runs nothing. Staging the inputs
// removes the overlap, so the calls can be tried again.
bool Batch::stageInputs() {
  bool changed = false;
  for (Use& use : uses_) {
    gocclCall& call = calls_[use.call];
    if (use.writes || use.isFactor || use.staging.defined() || !hasSeparateOutput(call.kind)) continue;
    const auto* old = static_cast<const char*>(use.tensor.const_data_ptr());
    addStaging(use);
    const auto move = [&](gocclBuffer& buffer) {
      buffer.data = static_cast<char*>(use.staging.mutable_data_ptr()) + (static_cast<char*>(buffer.data) - old);
    };
    if (use.block) {
      move(*use.block);
    } else if (call.send.blocks) {  // They are in lists_, which is not constant.
      std::for_each_n(const_cast<gocclBuffer*>(call.send.blocks), call.send.count, move);
    } else {
      move(call.send);
    }
    changed = true;
  }
  return changed;
}

c10::ArrayRef<gocclCall> Batch::prepare(gocclComm comm, double timeout, void* stream, gocclInterrupt interrupt) {
  setCommonFields(comm, timeout, stream, interrupt);
  if (hasStaging_ && device().is_cuda()) copyIn(uses_);
  if (hasStaging_ && device().is_cpu()) describeViews();
  return calls_;
}

void Batch::setCommonFields(gocclComm comm, double timeout, void* stream, gocclInterrupt interrupt) {
  for (gocclCall& call : calls_) {
    call.comm = comm;
    call.timeout = timeout;
    call.stream = stream;
    call.interrupt = interrupt;
  }
}

void Batch::describeViews() {
  views_.clear();
  views_.reserve(uses_.size());  // The calls point into it.
  for (gocclCall& call : calls_) call.viewCount = 0;
  for (const Use& use : uses_) {
    if (!use.staging.defined()) continue;
    const gocclView& view = views_.emplace_back(viewOf(use.tensor, use.staging, use.reads, use.writes));
    gocclCall& call = calls_[use.call];
    if (call.viewCount == 0) call.views = &view;
    ++call.viewCount;
  }
}

void Batch::copyIn(c10::ArrayRef<Use> uses) {
  for (const Use& use : uses) {
    if (!use.staging.defined() || !use.reads) continue;
    const at::AutoDispatchBelowADInplaceOrView noAutograd;
    use.staging.copy_(use.tensor);
  }
}

void Batch::copyBack(c10::ArrayRef<Use> uses) {
  for (const Use& use : uses) {
    if (!use.staging.defined() || !use.writes) continue;
    const at::AutoDispatchBelowADInplaceOrView noAutograd;
    use.tensor.copy_(use.staging);
  }
}

void Batch::recordOn(const c10::Stream& stream) const {
  const c10::impl::VirtualGuardImpl cuda(stream.device_type());
  for (const Use& use : uses_) {
    cuda.recordDataPtrOnStream(use.tensor.storage().data_ptr(), stream);
    if (use.staging.defined()) cuda.recordDataPtrOnStream(use.staging.storage().data_ptr(), stream);
  }
}

std::vector<at::Tensor> Batch::profiled() const {
  std::vector<at::Tensor> inputs, outputs;
  for (const Use& use : uses_) (use.reads ? inputs : outputs).push_back(use.tensor);
  return inputs.empty() ? outputs : inputs;
}

bool Batch::copiesBack() const {
  return std::any_of(uses_.begin(), uses_.end(), [](const Use& use) { return use.staging.defined() && use.writes; });
}

std::vector<Source> Batch::sources() const {
  std::vector<Source> sources;
  for (const gocclCall& call : calls_) {
    if (call.kind == gocclRecv) sources.emplace_back(call.root, call.tag);
  }
  return sources;
}

bool Batch::pointToPoint() const {
  return std::all_of(calls_.begin(), calls_.end(), [](const gocclCall& call) { return call.kind >= gocclSend; });
}

}  // namespace goccl
