// The four layouts of groups, read as one table. Whatever the device's memory holds, every row and
// expert that the table names exists.
#pragma once

#include <cstdint>

#include "numeric/host_device.hpp"
#include "numeric/integer.hpp"
#include "numeric/view.hpp"
#include "octavo/grouped.hpp"

namespace octavo::plan {

inline constexpr int kMaxExperts = 16'384;
inline constexpr int kRunAlignment = 128;  ///< Runs of row ids start on multiples of this.

struct Group {
  int expert = 0;
  int first_row = 0;
  int rows = 0;
};

/// The table has a slot for each expert. With row ids it has one for each band of rows instead,
/// and `run_at` then says whose each part of a band is.
class GroupTable {
 public:
  GroupTable(const Groups& groups, int experts, int rows)
      : groups_(groups),
        experts_(experts),
        rows_(rows),
        capacity_(experts > 0 ? rows / experts : 0),
        slots_(has_row_ids() ? ceil_div(rows, kBandRows) : experts) {}

  OCTAVO_HOST_DEVICE bool has_row_ids() const { return groups_.layout == Groups::Layout::row_ids; }
  OCTAVO_HOST_DEVICE int slots() const { return slots_; }

  /// Slots past the last are empty.
  OCTAVO_HOST_DEVICE Group at(int slot) const {
    if (slot >= slots_) return {};
    if (has_row_ids()) return band(slot * kBandRows);
    const Claim claim = claim_of(slot);
    const int first = clamp_index(claim.start, rows_);
    const int room = groups_.layout == Groups::Layout::masked ? capacity_ : rows_ - first;
    return {.expert = slot, .first_row = first, .rows = clamp_index(claim.count, room)};
  }

  /// What the caller's memory says of an expert, right or wrong. Not for row ids.
  struct Claim {
    std::int64_t start;
    std::int64_t count;
  };

  OCTAVO_HOST_DEVICE Claim claim_of(int expert) const {
    if (groups_.layout == Groups::Layout::offsets) {
      const int end = expert + static_cast<int>(groups_.values.cols) - experts_;
      const std::int64_t start = end > 0 ? value(end - 1) : 0;
      // Unsigned, as the difference of two wild offsets may overflow.
      return {start, static_cast<std::int64_t>(static_cast<std::uint64_t>(value(end)) - start)};
    }
    const bool masked = groups_.layout == Groups::Layout::masked;
    return {masked ? std::int64_t{expert} * capacity_ : load_index(groups_.starts, 0, expert),
            value(expert)};
  }

  /// The run of row ids that starts at `first_row`, as far as the next multiple of 128.
  template <class Lanes>
  OCTAVO_HOST_DEVICE Group run_at(int first_row) const {
    const std::int64_t id = value(first_row);
    const int most = clamp_index(rows_ - first_row, kRunAlignment);
    int rows = most;
    for (int row = kRunAlignment - 1 - Lanes::index(); row >= 0; row -= Lanes::kCount) {
      if (row < most && value(first_row + row) != id) rows = row;
    }
    rows = Lanes::min(rows);
    return is_expert(id) ? Group{static_cast<int>(id), first_row, rows} : Group{};
  }

 private:
  /// Neighbouring runs are scheduled together, because they usually share their weights.
  static constexpr int kBandRows = 8 * kRunAlignment;

  OCTAVO_HOST_DEVICE std::int64_t value(int i) const { return load_index(groups_.values, 0, i); }
  OCTAVO_HOST_DEVICE bool is_expert(std::int64_t id) const { return id >= 0 && id < experts_; }

  /// A band ends with its last run, so that the padding at the end of a buffer costs nothing.
  OCTAVO_HOST_DEVICE Group band(int first_row) const {
    const int most = clamp_index(rows_ - first_row, kBandRows);
    int rows = 0;
    for (int row = 0; row < most; row += kRunAlignment) {
      if (is_expert(value(first_row + row))) rows = clamp_index(row + kRunAlignment, most);
    }
    return {.first_row = first_row, .rows = rows};
  }

  Groups groups_;
  int experts_;
  int rows_;
  int capacity_;
  int slots_;
};

}  // namespace octavo::plan
