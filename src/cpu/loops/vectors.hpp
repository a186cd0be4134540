// Vectors, as the compiler's own types, so that operators work on any processor.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

namespace octavo::cpu {

/// A vector is made of *lanes*. Moving values costs least within one.
inline constexpr int kLaneBytes = 16;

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

/// Element `i` is element `kSource(i)` of `a` followed by `b`.
template <auto kSource, class V>
[[gnu::always_inline]] inline V shuffle(V a, V b) {
  return [&]<int... kIndices>(std::integer_sequence<int, kIndices...>) {
    return __builtin_shufflevector(a, b, kSource(kIndices)...);
  }(std::make_integer_sequence<int, sizeof a / sizeof a[0]>{});
}

/// Shuffles each lane alike. `kSources` count through that lane of `a`, and then of `b`.
template <int... kSources, class V>
[[gnu::always_inline]] inline V shuffle_lanes(V a, V b) {
  constexpr auto kSource = [](int i) {
    constexpr int kLane = sizeof...(kSources);
    constexpr int kSize = sizeof(V) / kLaneBytes * kLane;
    const int source = std::array{kSources...}[i % kLane];
    return source / kLane * kSize + i / kLane * kLane + source % kLane;
  };
  return shuffle<kSource>(a, b);
}

/// Elements of `a` and `b` by turns: from the first half of each lane, and from the second.
template <class V>
[[gnu::always_inline]] inline std::array<V, 2> interleave(V a, std::type_identity_t<V> b) {
  constexpr int kLane = kLaneBytes / sizeof a[0];
  return [&]<int... kIndices>(std::integer_sequence<int, kIndices...>) {
    return std::array{shuffle_lanes<kIndices % 2 * kLane + kIndices / 2 ...>(a, b),
                      shuffle_lanes<kIndices % 2 * kLane + (kLane + kIndices) / 2 ...>(a, b)};
  }(std::make_integer_sequence<int, kLane>{});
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
