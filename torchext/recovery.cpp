// Changing a group's members.
#include <algorithm>
#include <cstdio>

#include "backend.h"
#include "process.h"

namespace goccl {

c10::intrusive_ptr<c10d::Backend> Backend::shrink(const std::vector<int64_t>& excluded, int flags,
                                                  const c10::intrusive_ptr<Options>& opts) {
  constexpr int kAbort = 1;
  const auto timeout = opts ? opts->timeout : timeout_.load();
  auto shrunk = comm()->shrink({excluded.begin(), excluded.end()}, flags & kAbort, name_, timeout);
  int rank = 0, size = 0;
  check(gocclCommRank(shrunk->handle(), &rank, &size));
  return c10::make_intrusive<Backend>(store_, rank, size, timeout, name_, std::move(shrunk));
}

#ifdef C10D_BACKEND_HAS_RECONFIGURE

// Every rank's handle is a unique id, in hexadecimal. The ranks meet at the first one's.
c10d::ReconfigureHandle Backend::get_reconfigure_handle() const {
  const std::lock_guard lock(mutex_);
  if (invitation_.empty()) {
    gocclUniqueId id;
    check(gocclGetUniqueIdAt(&id, nullptr, nullptr));
    for (const unsigned char byte : id.bytes)
      invitation_ += {"0123456789abcdef"[byte >> 4], "0123456789abcdef"[byte & 15]};
  }
  return invitation_;
}

WorkPtr Backend::reconfigure(const c10d::ReconfigureOptions& opts) {
  auto handles =
      std::visit([](const auto& all) { return std::vector<std::string>(all.begin(), all.end()); }, opts.handles);
  if (!std::holds_alternative<std::vector<std::string>>(opts.handles)) std::sort(handles.begin(), handles.end());
  std::unique_lock lock(mutex_);
  const auto self = std::find(handles.begin(), handles.end(), invitation_);
  if (self == handles.end())
    fail("this rank's handle is not in the list. A handle serves once: get new ones for each reconfigure.");
  gocclUniqueId id;
  for (size_t i = 0; i < sizeof id.bytes; i++) {
    if (handles[0].size() != 2 * sizeof id.bytes ||
        std::sscanf(&handles[0][2 * i], "%2hhx", reinterpret_cast<unsigned char*>(&id.bytes[i])) != 1) {
      fail("the first handle is not one of goccl's");
    }
  }
  invitation_.clear();
  auto old = std::exchange(comm_, std::make_shared<Comm>());
  lock.unlock();
  old->abort();

  const auto rank = static_cast<int>(self - handles.begin()), size = static_cast<int>(handles.size());
  auto made = std::make_shared<Comm>(id, rank, size, name_, initialTimeout_, opts.timeout.value_or(timeout_));
  lock.lock();
  comm_ = std::move(made), rank_ = rank, size_ = size;
  sequence_ = 0, windows_ = 0;  // As on a rank that has just come.
  lock.unlock();
  return launch({c10d::OpType::UNKNOWN, "goccl:reconfigure"}, true, Batch());
}

#endif

}  // namespace goccl
