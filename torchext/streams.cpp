#include "streams.h"

#include <ATen/Context.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <dlfcn.h>

#include <algorithm>
#include <list>

#include "process.h"

namespace goccl {
namespace {

bool hasContext(int64_t index) {
  const at::CUDAHooksInterface& cuda = at::detail::getCUDAHooks();
  return cuda.hasCUDA() && index >= 0 && index < cuda.deviceCount() &&
         cuda.hasPrimaryContext(static_cast<c10::DeviceIndex>(index));
}

// A stream that is being captured runs nothing, and asking about its progress would spoil the capture.
bool isBusy(const c10::Stream& stream) {
  const c10::DeviceGuard guard(stream.device());
  return !isCapturing(stream) && !stream.query();
}

}  // namespace

// torch 2.11 can tell only through CUDA's headers, which the backend is built without, so this asks the driver that
// torch has loaded.
bool isCapturing(const c10::Stream& stream) {
  using Query = int (*)(void* stream, int* status);
  static void* const driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
  static const auto query = reinterpret_cast<Query>(driver ? dlsym(driver, "cuStreamIsCapturing") : nullptr);
  if (!query) fail("the CUDA driver, libcuda.so.1, is not loaded or has no cuStreamIsCapturing");
  int status = 0;  // CU_STREAM_CAPTURE_STATUS_NONE. An error leaves it, and shows in the next use of the stream.
  query(stream.native_handle(), &status);
  return status != 0;
}

StreamMark::StreamMark(const c10::Stream& stream) : device_(stream.device()) {
  const c10::DeviceGuard guard(device_);
  event_.emplace(c10::kCUDA).record(stream);
}

StreamMark::~StreamMark() {
  try {
    const c10::DeviceGuard guard(device_);
    event_.reset();
  } catch (const std::exception&) {
    // The GPU has failed, which the program learns from its next use of it.
  }
}

bool StreamMark::reached() const {
  const c10::DeviceGuard guard(device_);
  return event_->query();
}

void waitUntilReady(const StartCondition& ready, Comm& comm) {
  try {
    for (const Poller poller; !ready();) poller.sleep();
  } catch (const std::exception&) {
    comm.interrupt();
    throw;
  }
}

void Streams::order(const c10::Stream& stream, bool hasCopies) {
  std::unique_lock lock(mutex_);
  const std::optional<c10::Stream> last = std::exchange(lastStream_, stream);
  const bool lastHadCopies = std::exchange(lastHadCopies_, hasCopies);
  lock.unlock();
  if (!last || *last == stream || !(hasCopies || lastHadCopies)) return;
  // CUDA allows no wait across the edge of a capture. A replay is ordered by its stream alone.
  if (last->device() != stream.device() || isCapturing(*last) != isCapturing(stream)) return;
  c10::Event end(c10::kCUDA);
  end.record(*last);
  end.block(stream);
}

StartCondition Streams::barrierCondition(std::optional<int64_t> named, const std::optional<c10::Stream>& side,
                                         std::shared_ptr<Comm> comm, double timeout) const {
  std::vector<c10::DeviceIndex> devices;
  const c10::DeviceIndex own = device_;
  if (own >= 0) devices.push_back(own);
  if (named && *named != own && hasContext(*named)) devices.push_back(static_cast<c10::DeviceIndex>(*named));
  if (devices.empty() || comm->inherited() || comm->status() != gocclSuccess) return nullptr;

  const auto marks = std::make_shared<std::list<StreamMark>>();
  for (const c10::DeviceIndex index : devices) {
    const c10::Stream current = c10::impl::VirtualGuardImpl(c10::kCUDA).getStream(c10::Device(c10::kCUDA, index));
    const c10::DeviceGuard guard(current.device());
    if (isCapturing(current)) return nullptr;  // Asking about any other stream could spoil the capture too.
    if (isBusy(current)) marks->emplace_back(current);
  }
  if (side && isBusy(*side)) marks->emplace_back(*side);
  if (marks->empty()) return nullptr;

  return [marks, comm = std::move(comm), timeout, clock = Poller()] {
    // A failed call may hold its stream for ever. The barrier then starts, and reports the failure.
    if (comm->status() != gocclSuccess) return true;
    if (std::all_of(marks->begin(), marks->end(), std::mem_fn(&StreamMark::reached))) return true;
    if (timeout > 0 && clock.elapsed() > timeout) {
      fail("a barrier timed out after ", timeout, " s while it waited for this rank's CUDA stream");
    }
    return false;
  };
}

void Streams::deferBarrier(StartCondition started) {
  const std::lock_guard lock(mutex_);
  deferredBarrier_.swap(started);
  hasDeferredBarrier_ = true;
}

void Streams::startDeferredBarrier(Comm& comm) {
  if (!hasDeferredBarrier_ || comm.inherited()) return;
  std::unique_lock lock(mutex_);
  const StartCondition started = deferredBarrier_;
  lock.unlock();
  waitUntilReady(started, comm);
  hasDeferredBarrier_ = false;
}

}  // namespace goccl
