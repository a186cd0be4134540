// A thread's working memory for one call.
#pragma once

#include <cstddef>
#include <memory>
#include <new>

#include "cpu/kernels.hpp"

namespace octavo::cpu {

/// Starts on a cache line, and is not initialised: clearing a panel costs a small call dearly.
template <class T>
class Scratch {
 public:
  explicit Scratch(std::size_t count)
      : data_(static_cast<T*>(::operator new(count * sizeof(T), kAlignment))) {
    std::uninitialized_default_construct_n(data(), count);
  }

  T* data() const { return data_.get(); }
  T& operator[](std::ptrdiff_t index) const { return data()[index]; }

 private:
  static constexpr std::align_val_t kAlignment{kLineBytes};

  struct Free {
    void operator()(T* data) const { ::operator delete(data, kAlignment); }
  };

  std::unique_ptr<T, Free> data_;
};

}  // namespace octavo::cpu
