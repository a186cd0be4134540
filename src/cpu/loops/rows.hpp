// Loops over a row. They call the reference's own arithmetic, and the compiler vectorises them.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <span>

#include "cpu/kernels.hpp"
#include "cpu/loops/formats.hpp"
#include "numeric/activation.hpp"
#include "numeric/int8.hpp"

namespace octavo::cpu {

template <class Isa>
class RowLoops {
 public:
  [[gnu::flatten]] static void load(const ConstMatrix& source, At at, std::span<float> values) {
    with_format(source.dtype, [&]<class Format>(Format) {
      for_each_element<typename Format::Code>(
          source, at, std::ssize(values),
          [=](auto code, std::int64_t i) { values[i] = Format::decode(code); });
    });
  }

  [[gnu::flatten]] static void store(const Matrix& out, At at, std::span<const float> values) {
    with_format(out.dtype, [&]<class Format>(Format) {
      for_each_element<typename Format::Code>(
          out, at, std::ssize(values),
          [=](auto& code, std::int64_t i) { code = Format::encode(values[i]); });
    });
  }

  /// The runs are independent chains, which the processor overlaps.
  [[gnu::flatten]] static float sum_of_squares(std::span<const float> values) {
    std::array<float, kNormSums> sums{};
    for (std::size_t first = 0; first < values.size(); first += kNormRun) {
      float& kept = sums[first / kNormRun % kNormSums];
      float sum = kept;
      for (std::size_t i = first; i < std::min(first + kNormRun, values.size()); ++i) {
        sum = fmaf(values[i], values[i], sum);
      }
      kept = sum;
    }
    for (std::size_t count = kNormSums / 2; count > 0; count /= 2) {
      for (std::size_t i = 0; i < count; ++i) sums[i] = sums[2 * i] + sums[2 * i + 1];
    }
    return sums[0];
  }

  [[gnu::flatten]] static void gate(std::span<float> gates, const float* ups, float limit) {
    for (std::size_t i = 0; i < gates.size(); ++i) gates[i] = gated(gates[i], ups[i], limit);
  }

  /// The loop is vectorised only where its function is a constant, and it has no caps.
  [[gnu::flatten]] static void any_gate(std::span<float> gates, const float* ups,
                                        GateFunction gate) {
    using enum Gate::Function;
    const auto apply = [=](GateFunction known) {
      for (std::size_t i = 0; i < gates.size(); ++i) gates[i] = known(gates[i], ups[i]);
    };
    const auto uncapped = [&](Gate::Function function) {
      return GateFunction{{function, gate.layout, gate.alpha, gate.up_offset}, gate.limit};
    };
    if (gate.gate_cap > 0 || gate.up_cap > 0) {
      apply(gate);
    } else if (gate.function == gelu_tanh) {
      apply(uncapped(gelu_tanh));
    } else if (gate.function == relu2) {
      apply(uncapped(relu2));
    } else {
      apply(uncapped(silu));
    }
  }

  [[gnu::flatten]] static void add_weighted(std::span<float> sums, const float* values,
                                            float weight) {
    for (std::size_t i = 0; i < sums.size(); ++i) sums[i] = fmaf(values[i], weight, sums[i]);
  }

  [[gnu::flatten]] static void add_rectified(std::span<float> sums, const float* values,
                                             float weight) {
    for (std::size_t i = 0; i < sums.size(); ++i) {
      sums[i] += (values[i] < 0 ? 0 : values[i]) * weight;
    }
  }

  [[gnu::flatten]] static void finish(std::span<float> biases, const std::int32_t* sums,
                                      const float* scales, const float* zeros, float token_scale,
                                      float row_sum) {
    for (std::size_t i = 0; i < biases.size(); ++i) {
      const float bias = zeros != nullptr ? int8::offset(zeros[i], row_sum, biases[i]) : biases[i];
      biases[i] = int8::result(sums[i], scales[i], token_scale, bias);
    }
  }
};

}  // namespace octavo::cpu
