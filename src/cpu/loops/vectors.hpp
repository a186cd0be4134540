// Vectors, as the compiler's own types, so that operators work on any processor.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

namespace octavo::cpu {

template <class T, int kBytes>
struct VectorType {
  using Type [[gnu::vector_size(kBytes)]] = T;
};

template <class T, int kBytes>
using Vector = VectorType<T, kBytes>::Type;

template <class T>
[[gnu::always_inline]] inline T load_as(const void* source) {
  T value;
  std::memcpy(&value, source, sizeof value);
  return value;
}

template <class T>
[[gnu::always_inline]] inline void store_at(void* target, const T& value) {
  std::memcpy(target, &value, sizeof value);
}

template <class V>
[[gnu::always_inline]] inline V broadcast(auto value) {
  return value - V{};
}

/// Adds the vector's upper half to its lower, until `kBytes` are left.
template <class T, int kBytes, class V>
[[gnu::always_inline]] inline Vector<T, kBytes> fold(const V& vector) {
  if constexpr (sizeof(V) == kBytes) {
    return vector;
  } else {
    using Half = Vector<T, sizeof(V) / 2>;
    const auto* bytes = reinterpret_cast<const char*>(&vector);
    return fold<T, kBytes>(load_as<Half>(bytes) + load_as<Half>(bytes + sizeof(Half)));
  }
}

/// Calls `visit(first, size)` on batches that cover `count` items. `size` is a constant.
template <int kMost>
[[gnu::always_inline]] inline void in_batches(int count, auto visit, int first = 0) {
  for (; first + kMost <= count; first += kMost) visit(first, std::integral_constant<int, kMost>{});
  if constexpr (kMost > 1) in_batches<kMost - 1>(count, visit, first);
}

}  // namespace octavo::cpu
