// The quantisers' loops. They read values where they lie.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <limits>
#include <type_traits>

#include "cpu/kernels.hpp"
#include "cpu/loops/formats.hpp"
#include "cpu/loops/vectors.hpp"
#include "numeric/int8.hpp"
#include "numeric/scale.hpp"
#include "numeric/view.hpp"

namespace octavo::cpu {

template <class Isa>
class CodeLoops {
 public:
  /// Magnitudes sort as their bits do, NaNs last, so only the largest is decoded.
  [[gnu::flatten]] static float amax(const Run& run, float so_far) {
    with_float_format(run.source.dtype, [&]<class Format>(Format) {
      using Value = Format::Code;
      using Bits = std::conditional_t<sizeof(Value) == 2, std::uint16_t, std::uint32_t>;
      constexpr Bits kMagnitude = std::numeric_limits<Bits>::max() >> 1;
      Bits largest = 0;
      for_each_element<Value>(run.source, run.at, run.count, [&](Value value, std::int64_t) {
        largest = std::max<Bits>(largest, std::bit_cast<Bits>(value) & kMagnitude);
      });
      so_far = max_magnitude(so_far, Format::decode(std::bit_cast<Value>(largest)));
    });
    return so_far;
  }

  [[gnu::flatten]] static void encode(const Run& run, float scale, const Matrix& codes, At at) {
    with_float_format(run.source.dtype, [&]<class Format>(Format) {
      if (codes.dtype == DType::fp8) {
        encode_as<Format, ToFp8>(run, scale, codes, at);
      } else {
        encode_as<Format, ToInt8>(run, scale, codes, at);
      }
    });
  }

 private:
  using Floats = Isa::Floats;
  using Ints = Isa::Ints;
  using Bytes = Isa::Bytes;
  static constexpr int kLanes = sizeof(Floats) / 4;
  static constexpr int kBatch = sizeof(Bytes);

  // `one` is the reference's rounding. `many`, once narrowed and passed through `finish`, gives the
  // same codes in fewer steps. It needs a finite scale: that was made from the values, so no
  // quotient is then NaN or far out of range.

  struct ToInt8 {
    static int one(float quotient) { return int8::code_of(quotient); }
    static Ints many(Floats quotients, Floats /*values*/) { return Isa::nearest(quotients); }
    static Bytes finish(Bytes codes) { return codes < -127 ? -127 : codes; }
  };

  struct ToFp8 {
    static int one(float quotient) { return Fp8::encode(quotient); }

    /// The anchor's last place is FP8's step at the quotient's size, so the adder counts the steps.
    /// Signs come from the values, as `divide` loses that of -0.
    static Ints many(Floats quotients, Floats values) {
      constexpr int kDroppedBits = kFp32MantissaBits - 3;
      constexpr auto kLeastNormal = std::bit_cast<int>(0x1p-6F);
      const Ints exponent = Ints(quotients) & kFp32Infinity;
      const Ints power = exponent < kLeastNormal ? kLeastNormal : exponent;
      const Ints anchor = power + (kDroppedBits << kFp32MantissaBits);
      const Ints steps = Ints(Floats(Ints(quotients) & kFp32Magnitude) + Floats(anchor)) - anchor;
      return (steps + ((power - kLeastNormal) >> kDroppedBits)) | (Ints(values) >> 24 & -128);
    }

    static Bytes finish(Bytes codes) { return codes; }
  };

  template <class Format>
  static Floats load(const Format::Code* values) {
    if constexpr (std::is_same_v<Format, Fp32>) {
      return load_as<Floats>(values);
    } else {
      return Isa::widen(Format{}, values);
    }
  }

  /// As `ScaleReciprocal`, but for the sign of zero.
  static Floats divide(Floats values, float scale, float reciprocal) {
    if constexpr (!Isa::kHasFma) return values / scale;
    const Floats estimate = values * reciprocal;
    const Floats shortfall = Isa::add_scaled(values, estimate, -scale);
    return Isa::add_scaled(estimate, shortfall, reciprocal);
  }

  /// Takes whole batches, and returns how many values that is. As many at `upcoming` are
  /// prefetched.
  template <class Format, class Rounding, class Value>
  static std::int64_t encode_batches(const Value* values, std::int64_t count, const Value* upcoming,
                                     float scale, std::uint8_t* out) {
    const float reciprocal = 1 / scale;
    std::int64_t done = 0;
    for (; done + kBatch <= count; done += kBatch) {
      for (int i = 0; i < kBatch; i += kLineBytes / sizeof(Value)) {
        __builtin_prefetch(upcoming + done + i, 0, 2);
      }
      const auto codes = [&](std::int64_t i) {
        const Floats some = load<Format>(values + done + i * kLanes);
        return Rounding::many(divide(some, scale, reciprocal), some);
      };
      store_at(out + done, Rounding::finish(Isa::narrow({codes(0), codes(1), codes(2), codes(3)})));
    }
    return done;
  }

  template <class Format, class Rounding>
  static void encode_as(const Run& run, float scale, const Matrix& codes, At at) {
    const ConstMatrix& source = run.source;
    const auto* const values = element<typename Format::Code>(source, run.at.row, run.at.col);
    auto* const out = element<std::uint8_t>(codes, at.row, at.col);
    const std::int64_t count = run.count;
    const auto encode_from = [=](std::int64_t first, std::int64_t stride, std::int64_t out_stride) {
      for (std::int64_t i = first; i < count; ++i) {
        const float quotient = Format::decode(values[i * stride]) / scale;
        out[i * out_stride] = static_cast<std::uint8_t>(Rounding::one(quotient));
      }
    };
    if (source.col_stride != 1 || codes.col_stride != 1) {
      encode_from(0, source.col_stride, codes.col_stride);
      return;
    }
    // `amax` brought this row into cache, so memory is free to bring the next.
    const auto* const below = values + (run.at.row + 1 < source.rows ? source.row_stride : 0);
    const bool is_usual = ScaleReciprocal::handles(scale);
    encode_from(is_usual ? encode_batches<Format, Rounding>(values, count, below, scale, out) : 0,
                1, 1);
  }
};

}  // namespace octavo::cpu
