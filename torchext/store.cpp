#include "store.h"

#include <algorithm>
#include <vector>

#include "process.h"

namespace goccl {

// An exception must not cross into the core, so it is kept for rethrow.
template <class Use>
int StoreAdapter::guarded(void* self, Use use) noexcept {
  auto& adapter = *static_cast<StoreAdapter*>(self);
  if (exiting()) return 1;  // The store may be written in Python.
  try {
    use(adapter.store_);
    return 0;
  } catch (const std::exception&) {
    adapter.thrown_ = std::current_exception();
    return 1;
  }
}

int StoreAdapter::set(void* self, const char* key, const void* value, size_t size) noexcept {
  const auto* bytes = static_cast<const uint8_t*>(value);
  return guarded(self, [&](c10d::Store& store) { store.set(key, std::vector<uint8_t>(bytes, bytes + size)); });
}

int StoreAdapter::get(void* self, const char* key, void* value, size_t* size) noexcept {
  return guarded(self, [&](c10d::Store& store) {
    const std::vector<uint8_t> stored = store.get(key);
    *size = std::min(*size, stored.size());
    std::copy_n(stored.begin(), *size, static_cast<uint8_t*>(value));
  });
}

int StoreAdapter::add(void* self, const char* key, int64_t amount, int64_t* sum) noexcept {
  return guarded(self, [&](c10d::Store& store) { *sum = store.add(key, amount); });
}

void StoreAdapter::rethrow() const {
  if (thrown_) std::rethrow_exception(thrown_);
}

}  // namespace goccl
