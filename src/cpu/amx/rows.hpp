// Reading weights in plain rows, a line of one channel at a time.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cpu/amx/kernels.hpp"
#include "cpu/amx/lines.hpp"
#include "cpu/decoders/decoder.hpp"
#include "cpu/isa/vbmi.hpp"

namespace octavo::cpu::amx {

/// A strip's share of one segment.
template <class Codes>
class SegmentRows {
 public:
  [[gnu::always_inline]] SegmentRows(const RowStrip& strip, const Segment& segment)
      : rows_(strip.rows), bytes_(static_cast<int>(bytes_of(segment.count))) {
    rows_.first += bytes_of(segment.first - strip.first_col);
  }

  /// 64 codes from `col`, which is in the segment. Those past its end are 0.
  [[gnu::always_inline]] Vbmi::Bytes codes(int channel, int col) const {
    const auto byte = static_cast<int>(bytes_of(col));
    const Words line = load_bytes(rows_.row(channel) + byte, first_bytes(bytes_ - byte));
    return Decoder<Codes>::template load<kLineBytes>(&line);
  }

  [[gnu::always_inline]] void prefetch(int channel) const {
    __builtin_prefetch(rows_.row(channel), 0, 2);
    __builtin_prefetch(rows_.row(channel) + bytes_ - 1, 0, 2);
  }

 private:
  static std::size_t bytes_of(std::size_t cols) {
    return (cols * Codes::kDescription.code_bits + 7) / 8;
  }

  Rows rows_;
  int bytes_;
};

}  // namespace octavo::cpu::amx
