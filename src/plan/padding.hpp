// DeepGEMM's contiguous layouts, in which padding follows each expert's rows.
#pragma once

#include <cstdint>

#include "numeric/host_device.hpp"
#include "numeric/integer.hpp"
#include "numeric/view.hpp"

namespace octavo {

/// Zeroes the padding of a result, and says where the experts' rows lie if only their ends are
/// known.
struct PaddingStep {
  ConstMatrix layout;  ///< An expert or -1 for each row, or else the row at which each expert ends.
  int alignment;       ///< Of the experts' starts. It is 0 for an expert to each row.
  Matrix cleared;
  Matrix spans;  ///< The experts' starts above their counts, in int32. It may have no columns.

  OCTAVO_HOST_DEVICE bool is_padding(int row) const {
    if (alignment == 0) return load_index(layout, 0, row) < 0;
    return row < start_of(count_up_to(layout, row));
  }

  OCTAVO_HOST_DEVICE void write_span(int expert) const {
    const int start = start_of(expert);
    *element<int>(spans, 0, expert) = start;
    *element<int>(spans, 1, expert) = end_of(expert) > start ? end_of(expert) - start : 0;
  }

  OCTAVO_HOST_DEVICE int end_of(int expert) const {
    return clamp_index(load_index(layout, 0, expert), kMaxExtent);
  }

  OCTAVO_HOST_DEVICE int start_of(int expert) const {
    if (expert == 0) return 0;
    return clamp_index(round_up<std::int64_t>(end_of(expert - 1), alignment), kMaxExtent);
  }
};

}  // namespace octavo
