// The function between an expert's two products.
#pragma once

#include <cmath>
#include <cstdint>

#include "numeric/activation.hpp"
#include "numeric/host_device.hpp"
#include "octavo/moe.hpp"

namespace octavo {

struct GateFunction : Gate {
  float limit = 0;  ///< 0 for none.

  OCTAVO_HOST_DEVICE bool has_up() const { return layout != Layout::ungated; }

  /// The rows of `gate_up` that make hidden value `index` of `width`. With no up, they are one.
  OCTAVO_HOST_DEVICE std::int64_t gate_row(std::int64_t index) const {
    return layout == Layout::interleaved ? 2 * index : index;
  }
  OCTAVO_HOST_DEVICE std::int64_t up_row(std::int64_t index, std::int64_t width) const {
    if (layout == Layout::interleaved) return 2 * index + 1;
    return has_up() ? width + index : index;
  }

  /// `times_sigmoid(a, b)` is `a * sigmoid(b)`, as exactly or as quickly as the caller needs.
  OCTAVO_HOST_DEVICE float operator()(float gate, float up, auto times_sigmoid) const {
    const auto capped = [&](float value, float cap) {
      return cap > 0 ? times_sigmoid(2 * cap, 2 * value / cap) - cap : value;
    };
    if (limit > 0) {
      gate = at_most(gate, limit);
      up = within(up, limit);
    }
    float value = capped(gate, gate_cap);
    if (function == Function::relu2) {
      value = value < 0 ? 0 : value * value;
    } else if (function == Function::gelu_tanh) {
      // 1 + tanh(t) is twice sigmoid(2 t).
      value = times_sigmoid(value, gate * fmaf(gate * gate, 0.0713548163F, 1.59576912F));
    } else {
      value = times_sigmoid(value, alpha * gate);
    }
    return has_up() ? value * (capped(up, up_cap) + up_offset) : value;
  }

  /// With a sigmoid that is good to 1e-6, and keeps a NaN.
  OCTAVO_HOST_DEVICE float operator()(float gate, float up) const {
    return (*this)(gate, up, [](float value, float x) {
      return std::isnan(x) ? x : octavo::times_sigmoid(value, x);
    });
  }
};

}  // namespace octavo
