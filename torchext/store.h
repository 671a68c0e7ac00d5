#pragma once

#include <goccl.h>

#include <exception>
#include <torch/csrc/distributed/c10d/Store.hpp>

namespace goccl {

// Gives the core the use of one of torch's stores. It calls only set, get and add, which every store has.
class StoreAdapter {
 public:
  explicit StoreAdapter(c10d::Store& store) : store_(store) {}

  // Good for as long as this object lives.
  gocclStore functions() { return {set, get, add, this}; }

  // Throws what the store threw, if it did. That says more than the core's error can.
  void rethrow() const;

 private:
  static int set(void* self, const char* key, const void* value, size_t size) noexcept;
  static int get(void* self, const char* key, void* value, size_t* size) noexcept;
  static int add(void* self, const char* key, int64_t amount, int64_t* sum) noexcept;

  template <class Use>
  static int guarded(void* self, Use use) noexcept;

  c10d::Store& store_;
  std::exception_ptr thrown_;
};

}  // namespace goccl
