// Loops over a row. They call the reference's own arithmetic, and the compiler vectorises them.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <span>

#include "cpu/kernels.hpp"
#include "numeric/activation.hpp"
#include "numeric/view.hpp"

namespace octavo::cpu {

template <class Isa>
class RowLoops {
 public:
  [[gnu::flatten]] static void load(const ConstMatrix& source, At at, std::span<float> values) {
    with_format(source.dtype, [&]<class Format>(Format) {
      for_each<typename Format::Code>(
          source, at, values, [](auto code, float& value) { value = Format::decode(code); });
    });
  }

  [[gnu::flatten]] static void store(const Matrix& out, At at, std::span<const float> values) {
    with_format(out.dtype, [&]<class Format>(Format) {
      for_each<typename Format::Code>(
          out, at, values, [](auto& code, float value) { code = Format::encode(value); });
    });
  }

  [[gnu::flatten]] static void encode(const Matrix& codes, At at, std::span<const float> values,
                                      float scale) {
    if (codes.dtype == DType::fp8) {
      for_each<Fp8::Code>(codes, at, values,
                          [=](auto& code, float value) { code = Fp8::encode(value / scale); });
    } else {
      for_each<std::int8_t>(codes, at, values, [=](auto& code, float value) {
        code = static_cast<std::int8_t>(w4a8::code_of(value / scale));
      });
    }
  }

  /// As `max_magnitude`, but kept as an integer, which makes it a reduction that vectorises.
  [[gnu::flatten]] static float amax(std::span<const float> values, float so_far) {
    std::uint32_t largest = to_bits(so_far);
    for (const float value : values) largest = std::max(largest, to_bits(value) & kFp32Magnitude);
    return from_bits(largest);
  }

  [[gnu::flatten]] static float sum(std::span<const float> values) {
    return ordered_sum(values, [](float sum, float value) { return sum + value; });
  }

  [[gnu::flatten]] static float sum_of_squares(std::span<const float> values) {
    return ordered_sum(values, [](float sum, float value) { return fmaf(value, value, sum); });
  }

  [[gnu::flatten]] static void gate(std::span<float> gates, const float* ups, float limit) {
    for (std::size_t i = 0; i < gates.size(); ++i) gates[i] = gated(gates[i], ups[i], limit);
  }

  [[gnu::flatten]] static void add_weighted(std::span<float> sums, const float* values,
                                            float weight) {
    for (std::size_t i = 0; i < sums.size(); ++i) sums[i] = fmaf(values[i], weight, sums[i]);
  }

 private:
  struct Fp32 {
    using Code = float;
    static float encode(float value) { return value; }
    static float decode(float value) { return value; }
  };

  static void with_format(DType dtype, auto body) {
    switch (dtype) {
      case DType::fp8: body(Fp8{}); break;
      case DType::bf16: body(Bf16{}); break;
      case DType::fp16: body(Fp16{}); break;
      default: body(Fp32{}); break;
    }
  }

  template <class Code>
  static void for_each(const auto& matrix, At at, auto values, auto visit) {
    auto* const first = element<Code>(matrix, at.row, at.col);
    const std::int64_t stride = matrix.col_stride;
    if (stride == 1) {
      for (std::size_t i = 0; i < values.size(); ++i) visit(first[i], values[i]);
    } else {
      for (std::int64_t i = 0; i < std::ssize(values); ++i) visit(first[i * stride], values[i]);
    }
  }

  /// The runs are independent chains, which the processor overlaps.
  static float ordered_sum(std::span<const float> values, auto add) {
    std::array<float, kNormSums> sums{};
    for (std::size_t first = 0; first < values.size(); first += kNormRun) {
      float& kept = sums[first / kNormRun % kNormSums];
      float sum = kept;
      for (std::size_t i = first; i < std::min(first + kNormRun, values.size()); ++i) {
        sum = add(sum, values[i]);
      }
      kept = sum;
    }
    for (std::size_t count = kNormSums / 2; count > 0; count /= 2) {
      for (std::size_t i = 0; i < count; ++i) sums[i] = sums[2 * i] + sums[2 * i + 1];
    }
    return sums[0];
  }
};

}  // namespace octavo::cpu
