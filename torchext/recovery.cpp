// Changing a group's members.
#include <algorithm>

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

// Handles often travel through a store, so they are contacts, which hold no secret.
c10d::ReconfigureHandle Backend::get_reconfigure_handle() const {
  const std::lock_guard lock(mutex_);
  if (contact_.empty()) {
    gocclContact contact;
    check(gocclGetContact(&contact));
    contact_.assign(contact.text, sizeof contact.text);
  }
  return contact_;
}

WorkPtr Backend::reconfigure(const c10d::ReconfigureOptions& opts) {
  auto handles =
      std::visit([](const auto& all) { return std::vector<std::string>(all.begin(), all.end()); }, opts.handles);
  if (!std::holds_alternative<std::vector<std::string>>(opts.handles)) std::sort(handles.begin(), handles.end());
  std::unique_lock lock(mutex_);
  const auto self = std::find(handles.begin(), handles.end(), contact_);
  if (self == handles.end())
    fail("this rank's handle is not in the list. A handle serves once: get new ones for each reconfigure.");
  std::vector<gocclContact> contacts(handles.size());
  for (size_t i = 0; i < handles.size(); i++) {
    if (handles[i].size() != sizeof contacts[i].text) fail("handle ", i, " is not one of goccl's");
    handles[i].copy(contacts[i].text, sizeof contacts[i].text);
  }
  contact_.clear();
  auto old = std::exchange(comm_, std::make_shared<Comm>());
  lock.unlock();
  old->abort();

  const auto rank = static_cast<int>(self - handles.begin()), size = static_cast<int>(handles.size());
  auto made = std::make_shared<Comm>(contacts, rank, name_, initialTimeout_, opts.timeout.value_or(timeout_));
  lock.lock();
  comm_ = std::move(made);
  rank_ = rank;
  size_ = size;
  // The counters restart, so that they match those of a rank that has just joined.
  sequence_ = 0;
  windows_ = 0;
  lock.unlock();
  return launch({c10d::OpType::UNKNOWN, "goccl:reconfigure"}, true, Batch());
}

#endif

}  // namespace goccl
