// torch's one-sided windows.
#include <c10/core/impl/VirtualGuardImpl.h>

#include "backend.h"
#include "process.h"

#ifdef C10D_BACKEND_HAS_WINDOW

namespace goccl {

class Window final : public c10d::Window {
 public:
  Window(c10::intrusive_ptr<Backend> backend, int tag)
      : backend_(std::move(backend)), comm_(backend_->comm()), tag_(tag) {}

  ~Window() override {
    if (handle_ && !comm_->inherited()) gocclWindowDeregister(handle_);
  }

  void tensor_register(const at::Tensor& tensor, bool owning) override {
    if (handle_) fail("this window has a tensor already; deregister that first");
    if (!(tensor.is_cpu() || tensor.is_cuda()) || tensor.layout() != at::kStrided || !tensor.is_contiguous() ||
        tensor.is_conj() || tensor.is_neg()) {
      fail("a window needs a contiguous CPU or CUDA tensor");
    }
    const gocclBuffer memory{tensor.data_ptr(), static_cast<int64_t>(tensor.nbytes()), nullptr, gocclUint8,
                             tensor.is_cuda() ? gocclCudaMemory : gocclHostMemory};
    postponingSignals([&] {
      check(gocclWindowRegister(&handle_, comm_->handle(), &memory, Interrupter::hook()));
      type_ = tensor.scalar_type();
      device_ = tensor.device();
      if (owning) storage_ = tensor.storage();
    });
  }

  // In torch every rank calls this, and puts need not have been signalled before it. So the ranks exchange signals
  // here, after which all earlier puts have arrived.
  void tensor_deregister() override {
    requireTensor();
    postponingSignals([&] {
      backend_->submit({c10d::OpType::BARRIER, "goccl:deregister"}, false, [&](Batch& batch) {
        for (int peer = 0; peer < backend_->getSize(); peer++) {
          batch.addOn(device_, gocclSignal, peer);
          batch.addOn(device_, gocclWaitSignal, peer);
        }
      });
      if (device_.is_cuda()) c10::impl::VirtualGuardImpl(device_.type()).getStream(device_).synchronize();
      check(gocclWindowDeregister(std::exchange(handle_, 0)));
      storage_ = {};
    });
  }

  WorkPtr put(const at::Tensor& tensor, int64_t peer, int64_t offset, bool async,
              const c10d::PutOptions& opts) override {
    requireTensor();
    if (tensor.scalar_type() != type_)
      fail("cannot put a tensor of ", tensor.scalar_type(), " into a window of ", type_);
    int64_t bytes = 0;
    const bool overflows = __builtin_mul_overflow(offset, tensor.element_size(), &bytes);
    if (overflows) fail("offset ", offset, " is outside the window");
    return start({c10d::OpType::SEND, "goccl:put"}, async, opts.timeout, [&](Batch& batch) {
      gocclCall& call = batch.add(gocclPut, peer);
      call.window = handle_;
      call.offset = bytes;
      call.send = batch.read(tensor);
    });
  }

  WorkPtr signal(int64_t peer, bool async, const c10d::SignalOptions& opts) override {
    return start({c10d::OpType::SEND, "goccl:signal"}, async, opts.timeout,
                 [&](Batch& batch) { batch.addOn(device_, gocclSignal, peer).tag = tag(); });
  }

  WorkPtr wait_signal(int64_t peer, bool async, const c10d::WaitSignalOptions& opts) override {
    return start({c10d::OpType::RECV, "goccl:wait_signal"}, async, opts.timeout,
                 [&](Batch& batch) { batch.addOn(device_, gocclWaitSignal, peer).tag = tag(); });
  }

  at::Tensor map_remote_tensor(int64_t) override { fail("another rank's window cannot be mapped; put into it"); }

  c10d::WindowAttr get_attr(int64_t) override { return {c10d::WindowAccessType::SEPARATE}; }

 private:
  // Signals on CUDA have only 256 tags, so windows reuse the tags from 1 to 255.
  int tag() const { return device_.is_cuda() ? (tag_ - 1) % 255 + 1 : tag_; }

  void requireTensor() const {
    if (!handle_) fail("this window has no tensor; register one first");
  }

  WorkPtr start(Label label, bool async, std::chrono::milliseconds timeout, c10::function_ref<void(Batch&)> fill) {
    Backend::Mode mode(true);
    mode.timeout = timeout;
    WorkPtr work = backend_->submit(label, mode, fill);
    if (work && !async) work->wait();
    return work;
  }

  const c10::intrusive_ptr<Backend> backend_;
  const std::shared_ptr<Comm> comm_;
  const int tag_;  // Keeps its signals from other windows'. 0 is for deregistering.
  gocclWindow handle_ = 0;
  at::ScalarType type_ = at::kByte;
  c10::Device device_ = c10::kCPU;  // Of its last tensor, and so of its signals.
  c10::Storage storage_;
};

c10::intrusive_ptr<c10d::Window> Backend::new_window(const std::optional<at::Tensor>& tensor) {
  auto window = c10::make_intrusive<Window>(c10::intrusive_ptr<Backend>::reclaim_copy(this), windows_ + 1);
  postponingSignals([&] {
    if (tensor) window->tensor_register(*tensor, true);
    ++windows_;  // Only now, so that a rank whose tensor is refused gets the same tag when it tries again.
  });
  return window;
}

}  // namespace goccl

#endif
