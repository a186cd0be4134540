// Stored INT4, MXFP4 and NVFP4 weights for tests, and their values by the formats' definitions.
#pragma once

#include <array>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <initializer_list>
#include <random>
#include <string>
#include <vector>

#include "arena.hpp"

namespace octavo::test {

inline std::vector<FourBitFormat> int4_formats(std::initializer_list<std::int64_t> group_sizes) {
  std::vector<FourBitFormat> formats;
  for (const std::int64_t group_size : group_sizes) {
    for (const DType type : {DType::bf16, DType::fp16, DType::fp32}) {
      formats.push_back(FourBitFormat::int4(group_size, type, false));
      formats.push_back(FourBitFormat::int4(group_size, type, true));
    }
  }
  return formats;
}

inline std::vector<FourBitFormat> with_fp4(std::vector<FourBitFormat> formats) {
  formats.push_back(FourBitFormat::mxfp4());
  formats.push_back(FourBitFormat::nvfp4());
  return formats;
}

inline std::string label_of(const FourBitFormat& format) {
  return std::string(name_of(format.scale_type)) + " scales for groups of " +
         std::to_string(format.group_size) + (format.has_zeros ? ", with zeros" : "");
}

inline std::uint32_t bits_at(const ConstMatrix& matrix, std::int64_t row, std::int64_t col) {
  std::uint32_t bits = 0;
  std::memcpy(&bits, address_of(matrix, row, col), size_of(matrix.dtype));
  return bits;
}

/// Gives each element the low bytes of `bits(row, col)`.
void fill_bits(const Matrix& matrix, auto bits) {
  for (int row = 0; row < matrix.rows; ++row) {
    for (int col = 0; col < matrix.cols; ++col) {
      const auto word = static_cast<std::uint32_t>(bits(row, col));
      std::memcpy(address_of(matrix, row, col), &word, size_of(matrix.dtype));
    }
  }
}

/// This shares no code with `src/format`.
struct Stored : FourBit {
  FourBitFormat format;
  std::int64_t cols = 0;

  bool is_int4() const { return size_of(format.scale_type) > 1; }

  double scale(std::int64_t n, std::int64_t group) const {
    if (format.scale_type != DType::e8m0) return reference::load(scales, n, group);
    const auto byte = static_cast<int>(bits_at(scales, n, group));
    return byte == 255 ? NAN : std::ldexp(1.0, byte - 127);
  }

  double value(std::int64_t n, std::int64_t k) const {
    constexpr std::array<double, 8> kE2m1 = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
    const std::int64_t group = k / format.group_size;
    const std::uint32_t code = bits_at(codes, n, k / 2) >> k % 2 * 4 & 0xF;
    if (is_int4()) {
      const double zero = format.has_zeros ? bits_at(zeros, n, group) % 16 : 8;
      return (code - zero) * scale(n, group);
    }
    const double global = global_scales.cols > 0 ? reference::load(global_scales, n, 0) : 1;
    return (code < 8 ? 1 : -1) * kE2m1.at(code % 8) * scale(n, group) * global;
  }

  /// Each scale becomes `value()`, rounded to its type. Those of 8 bits drop the sign.
  void fill_scales(auto value) const {
    if (format.scale_type == DType::e8m0) {
      return fill_bits(scales, [&](int, int) { return 127 + std::ilogb(value()); });
    }
    for (int n = 0; n < scales.rows; ++n) {
      for (int group = 0; group < scales.cols; ++group) {
        reference::store(scales, n, group, is_int4() ? value() : std::abs(value()));
      }
    }
  }
};

class FourBitArena : public Arena {
 protected:
  /// Poisoned. If `is_strided`, neither a row nor a column of any part is contiguous.
  Stored blank(const FourBitFormat& format, std::int64_t rows, std::int64_t cols,
               bool is_strided = false) {
    const auto part = [&](DType dtype, std::int64_t width) {
      if (!is_strided) return matrix(dtype, rows, width);
      return Matrix{matrix(dtype, width, 2 * rows).data, dtype, rows, width, 2, 2 * rows};
    };
    const std::int64_t groups = ceil_div(cols, format.group_size);
    return {{part(DType::int8, ceil_div(cols, 2)), part(format.scale_type, groups),
             format.has_zeros ? part(DType::int8, groups) : Matrix{},
             format.scale_type == DType::fp8 ? part(DType::fp32, 1) : Matrix{}},
            format,
            cols};
  }

  /// Random codes and zeros, spare nibbles included, and scales that are small powers of two.
  Stored random_weights(const FourBitFormat& format, std::int64_t rows, std::int64_t cols,
                        bool is_strided = false) {
    const Stored stored = blank(format, rows, cols, is_strided);
    fill_bits(stored.codes, [&](int, int) { return random(); });
    fill_bits(stored.zeros, [&](int, int) { return random(); });
    fill_bits(stored.global_scales, [&](int, int) { return to_bits(power_of_two()); });
    stored.fill_scales([&] { return power_of_two(); });
    return stored;
  }

  Repacked room_for(const FourBitFormat& format, std::int64_t rows, std::int64_t cols) {
    const auto [records, scales] = repacked_shapes(format, rows, cols);
    return {matrix(records.dtype, records.rows, records.cols),
            matrix(scales.dtype, scales.rows, scales.cols)};
  }

  Weight repacked(const Stored& stored) {
    const Repacked out = room_for(stored.format, stored.codes.rows, stored.cols);
    return repack(stored.format, stored.cols, stored, out, context());
  }

  std::uint32_t random() { return random_(); }

  /// Of either sign, and within so many powers of two of 1.
  float random_float(float reach) {
    const float size = std::exp2(std::uniform_real_distribution<float>(-reach, reach)(random_));
    return random() % 2 == 0 ? size : -size;
  }

 private:
  float power_of_two() { return from_bits(to_bits(random_float(1.5F)) & 0xFF80'0000); }

  std::mt19937 random_{7};
};

}  // namespace octavo::test
