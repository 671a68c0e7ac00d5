#include "batch.h"

#include <ATen/MemoryOverlap.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/empty.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <algorithm>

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

  at::Tensor dense = tensor;
  if (!tensor.is_contiguous() || tensor.is_conj() || tensor.is_neg() || (copiesInputs_ && !writes)) {
    if (writes && at::has_internal_overlap(tensor) == at::MemOverlap::Yes) {
      fail("cannot write to a tensor whose elements share memory, as those of an expanded one do. Clone it first.");
    }
    const at::AutoDispatchBelowADInplaceOrView noAutograd;
    dense = at::empty(tensor.sizes(), tensor.options());
    if (reads) dense.copy_(tensor);
    if (writes) standIns_.emplace_back(tensor, dense);
  }
  if (dense.numel() > 0 && dense.storage().nbytes() < (dense.storage_offset() + dense.numel()) * dense.itemsize()) {
    fail("a tensor of ", dense.numel(), " elements has a storage of only ", dense.storage().nbytes(), " bytes");
  }
  const gocclBuffer buffer{writes ? dense.mutable_data_ptr() : const_cast<void*>(dense.const_data_ptr()),
                           type ? dense.numel() : static_cast<int64_t>(dense.nbytes()), nullptr,
                           type.value_or(gocclUint8), device.is_cuda() ? gocclCudaMemory : gocclHostMemory};
  (reads ? inputs_ : outputs_).push_back(std::move(dense));
  return buffer;
}

gocclBuffer Batch::useEach(at::TensorList tensors, int ranks, bool writes) {
  if (std::ssize(tensors) != ranks) {
    fail("the ", writes ? "output" : "input", " list has ", tensors.size(), " tensors for ", ranks, " ranks");
  }
  std::vector<gocclBuffer> blocks;
  blocks.reserve(ranks);
  for (const at::Tensor& tensor : tensors) blocks.push_back(use(tensor, !writes, writes));
  return keep(std::move(blocks));
}

gocclBuffer Batch::cut(const gocclBuffer& whole, const at::Tensor& tensor, at::IntArrayRef rows, int ranks) {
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
  for (; rank < ranks && rows[rank] >= 0 && rows[rank] <= total - row; row += rows[rank++]) {
    blocks[rank].data = static_cast<char*>(whole.data) + row * rowBytes;
    blocks[rank].count = rows[rank] * rowCount;
  }
  if (rank < ranks || row != total) fail("the split sizes ", rows, " do not divide the tensor's ", total, " rows");
  return keep(std::move(blocks));
}

gocclBuffer Batch::keep(std::vector<gocclBuffer> blocks) {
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
  const at::ScalarType type = inputs_.back().scalar_type();
  if (factor.defined() && factor.device() == device() && (factor.is_cuda() || factor.scalar_type() == type)) {
    call.scale = read(factor.to(type));  // A factor on the GPU is read there, when the call runs.
  } else {
    double& value = factors_.emplace_front(factor.defined() ? factor.item().toDouble() : supplement->double_factor);
    call.scale = {&value, 1, nullptr, gocclFloat64, gocclHostMemory};
  }
}

c10::ArrayRef<gocclCall> Batch::seal(gocclComm comm, double timeout, void* stream, gocclInterrupt interrupt) {
  for (gocclCall& call : calls_) {
    call.comm = comm;
    call.timeout = timeout;
    call.stream = stream;
    call.interrupt = interrupt;
  }
  return calls_;
}

void Batch::copyBack() const {
  if (standIns_.empty()) return;
  const at::AutoDispatchBelowADInplaceOrView noAutograd;
  for (const auto& [tensor, standIn] : standIns_) tensor.copy_(standIn);
}

void Batch::recordOn(const c10::Stream& stream) const {
  const c10::impl::VirtualGuardImpl cuda(stream.device_type());
  const auto record = [&](const at::Tensor& t) { cuda.recordDataPtrOnStream(t.storage().data_ptr(), stream); };
  std::for_each(inputs_.begin(), inputs_.end(), record);
  std::for_each(outputs_.begin(), outputs_.end(), record);
  for (const auto& pair : standIns_) record(pair.first);
}

bool Batch::pointToPoint() const {
  return std::all_of(calls_.begin(), calls_.end(), [](const gocclCall& call) { return call.kind >= gocclSend; });
}

}  // namespace goccl
