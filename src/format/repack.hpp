// Moves 4-bit weights between their stored form and records. Hosts and GPUs run the same code.
#pragma once

#include <cmath>
#include <cstdint>

#include "format/records.hpp"

namespace octavo::records {

/// What both directions know. A *piece* is one pair of channels in one record.
struct Shape {
  Layout layout;
  std::int64_t rows;
  std::int64_t cols;
  std::int64_t group_size;

  OCTAVO_HOST_DEVICE std::int64_t across() const { return ceil_div(cols, kCols); }
  OCTAVO_HOST_DEVICE std::int64_t pieces() const {
    return ceil_div(rows, kRows) * across() * kPairs;
  }
};

struct Piece {
  OCTAVO_HOST_DEVICE Piece(const Shape& shape, std::int64_t index)
      : pair(static_cast<int>(index % kPairs)),
        // NOLINTNEXTLINE(clang-analyzer-core.DivideZero): with no columns there is no piece.
        down(index / kPairs / shape.across()),
        across(index / kPairs % shape.across()) {}

  OCTAVO_HOST_DEVICE std::int64_t channel(int row) const { return down * kRows + row; }
  OCTAVO_HOST_DEVICE std::int64_t col(int within) const { return across * kCols + within; }

  int pair;
  std::int64_t down;
  std::int64_t across;
};

/// Writes a scale times `2^shift`, which its type holds exactly.
OCTAVO_HOST_DEVICE void move_scale(const void* from, void* to, DType type, int shift) {
  if (size_of(type) == 1) {
    const std::uint8_t byte = *static_cast<const std::uint8_t*>(from);
    *static_cast<std::uint8_t*>(to) = byte == E8m0::kNan ? byte : byte + shift;
    return;
  }
  const float scale = ldexpf(load_scale(from, type), shift);
  if (type == DType::fp32) {
    *static_cast<float*>(to) = scale;
  } else {
    *static_cast<std::uint16_t*>(to) =
        type == DType::bf16 ? Bf16::encode(scale) : Fp16::encode(scale);
  }
}

/// The power of two that a channel's scales were raised by.
OCTAVO_HOST_DEVICE int shift_for(float channel_scale, DType scale_type) {
  if (scale_type == DType::fp8 || std::isnan(channel_scale)) return 0;
  const int exponent = static_cast<int>(to_bits(channel_scale) >> kFp32MantissaBits) - kFp32Bias;
  return top_exponent(scale_type) - exponent;
}

/// The first pass of repacking, with an item for each channel.
struct ChooseChannelScales {
  ConstFourBit stored;
  Matrix channel_scales;

  OCTAVO_HOST_DEVICE std::int64_t items() const { return channel_scales.rows; }
  OCTAVO_HOST_DEVICE std::int64_t values_each() const { return stored.scales.cols; }

  OCTAVO_HOST_DEVICE void operator()(std::int64_t n) const {
    const DType type = stored.scales.dtype;
    float largest = power_of_two(1 - kFp32Bias);
    bool is_valid = true;
    for (std::int64_t group = 0; group < stored.scales.cols; ++group) {
      const float scale = load_scale(address_of(stored.scales, n, group), type);
      if (std::isfinite(scale)) largest = fmaxf(largest, fabsf(scale));
      // The decoders of 8-bit scales know neither signs nor NaN, so the whole channel becomes NaN.
      is_valid &= size_of(type) > 1 || (std::isfinite(scale) && !std::signbit(scale));
    }
    const float unit =
        fminf(from_bits(to_bits(largest) & kFp32Infinity), power_of_two(top_exponent(type)));
    const float scale = type == DType::fp8 ? *element<float>(stored.global_scales, n, 0) : unit;
    *element<float>(channel_scales, n, 0) = is_valid ? scale : from_bits(kFp32Magnitude);
  }
};

/// The second, with an item for each piece. All that lies beyond the edges is zero.
struct FillRecords {
  Shape shape;
  ConstFourBit stored;
  Repacked out;

  OCTAVO_HOST_DEVICE std::int64_t items() const { return shape.pieces(); }
  OCTAVO_HOST_DEVICE static std::int64_t values_each() { return std::int64_t{2} * kCols; }

  OCTAVO_HOST_DEVICE void operator()(std::int64_t index) const {
    const Layout& layout = shape.layout;
    const Piece piece(shape, index);
    auto* record = element<std::uint8_t>(out.records, piece.down, piece.across * layout.bytes());
    for (int row = piece.pair; row < kRows; row += kPairs) {
      for (int word = 0; word < 16; ++word) {
        *reinterpret_cast<std::uint32_t*>(record + layout.word_at(row, word % 4, word / 4)) =
            word_of(piece.channel(row), piece.col(word / 4 * kStepCols + word % 4 * 2));
      }
    }
    std::uint8_t* groups = record + kHalfBytes;
    for (int group = 0; group < layout.groups(); ++group) fill_group(piece, group, groups);
    const int used = layout.has_zeros ? layout.zeros_at(kPairs, 0) : layout.scale_bytes();
    if (used + piece.pair < layout.group_bytes) groups[used + piece.pair] = 0;
  }

 private:
  /// A stored byte's two codes end 16 bits apart.
  OCTAVO_HOST_DEVICE std::uint32_t word_of(std::int64_t n, std::int64_t first) const {
    std::uint32_t word = 0;
    for (int col = 0; col < kStepCols && n < shape.rows && first + col < shape.cols; col += 8) {
      const std::uint32_t byte = *element<std::uint8_t>(stored.codes, n, (first + col) / 2);
      const std::uint32_t kept = first + col + 1 < shape.cols ? byte : byte & 0xF;
      word |= (kept * 0x1001 & 0x000F'000F) << shift_of(col);
    }
    return word;
  }

  OCTAVO_HOST_DEVICE void fill_group(const Piece& piece, int group, std::uint8_t* groups) const {
    const Layout& layout = shape.layout;
    const std::int64_t k = piece.col(group * layout.group_cols());
    const std::int64_t column = k / shape.group_size;
    int zeros = 0;
    for (int row = piece.pair; row < kRows; row += kPairs) {
      const std::int64_t n = piece.channel(row);
      std::uint8_t* scale = groups + layout.scale_at(row, group);
      if (n >= shape.rows || k >= shape.cols) {
        for (int i = 0; i < size_of(layout.scale_type); ++i) scale[i] = 0;
        continue;
      }
      move_scale(address_of(stored.scales, n, column), scale, layout.scale_type,
                 shift_for(*element<float>(out.channel_scales, n, 0), layout.scale_type));
      if (layout.has_zeros) {
        zeros |= (*element<std::uint8_t>(stored.zeros, n, column) & 0xF) << row / kPairs * 4;
      }
    }
    if (layout.has_zeros) groups[layout.zeros_at(piece.pair, group)] = zeros;
  }
};

/// The way back, with an item for each piece.
struct EmptyRecords {
  Shape shape;
  ConstRepacked repacked;
  FourBit out;

  OCTAVO_HOST_DEVICE std::int64_t items() const { return shape.pieces(); }
  OCTAVO_HOST_DEVICE static std::int64_t values_each() { return std::int64_t{2} * kCols; }

  OCTAVO_HOST_DEVICE void operator()(std::int64_t index) const {
    const Piece piece(shape, index);
    const auto* record =
        element<std::uint8_t>(repacked.records, piece.down, piece.across * shape.layout.bytes());
    for (int row = piece.pair; row < kRows && piece.channel(row) < shape.rows; row += kPairs) {
      write_codes(piece, row, record);
      write_groups(piece, row, record + kHalfBytes);
    }
  }

 private:
  OCTAVO_HOST_DEVICE void write_codes(const Piece& piece, int row,
                                      const std::uint8_t* record) const {
    for (int col = 0; col < kCols && piece.col(col) < shape.cols; col += 2) {
      const int place = shape.layout.word_at(row, quad_of(col), col / kStepCols);
      const std::uint32_t codes =
          *reinterpret_cast<const std::uint32_t*>(record + place) >> shift_of(col) & 0x000F'000F;
      *element<std::uint8_t>(out.codes, piece.channel(row), piece.col(col) / 2) =
          codes | codes >> 12;
    }
  }

  /// The record in which a stored group starts writes it.
  OCTAVO_HOST_DEVICE void write_groups(const Piece& piece, int row,
                                       const std::uint8_t* groups) const {
    const Layout& layout = shape.layout;
    const std::int64_t n = piece.channel(row);
    const float channel_scale = *element<float>(repacked.channel_scales, n, 0);
    if (layout.scale_type == DType::fp8 && piece.across == 0) {
      *element<float>(out.global_scales, n, 0) = channel_scale;
    }
    for (int group = 0; group < layout.groups(); ++group) {
      const std::int64_t k = piece.col(group * layout.group_cols());
      if (k >= shape.cols || k % shape.group_size != 0) continue;
      move_scale(groups + layout.scale_at(row, group),
                 address_of(out.scales, n, k / shape.group_size), layout.scale_type,
                 -shift_for(channel_scale, layout.scale_type));
      if (layout.has_zeros) {
        *element<std::uint8_t>(out.zeros, n, k / shape.group_size) =
            groups[layout.zeros_at(piece.pair, group)] >> row / kPairs * 4 & 0xF;
      }
    }
  }
};

}  // namespace octavo::records
