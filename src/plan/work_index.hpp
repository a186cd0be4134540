// From a work index to a tile, with no list of tiles to build or to store.
#pragma once

#include <cstdint>

#include "numeric/host_device.hpp"
#include "plan/grouped_schedule.hpp"

namespace octavo::plan {

/// The threads that read a schedule together. A GPU uses a warp, and a host this.
struct OneLane {
  static constexpr int kCount = 1;
  static int index() { return 0; }
  static int min(int value) { return value; }
  static std::uint32_t running_sum(std::uint32_t value) { return value; }
  static auto from(int /*lane*/, auto value) { return value; }
};

/// All that a `UnitCursor` needs in order to carry on where another left off.
struct Bookmark {
  int first_slot = 0;
  std::uint32_t first_unit = 0;
};

/// Finds a list's units, in rising order. Each lane holds one group of a window that slides along
/// the table.
template <class Lanes, List kList>
class UnitCursor {
 public:
  OCTAVO_HOST_DEVICE explicit UnitCursor(const GroupedSchedule& schedule, Bookmark start = {})
      : schedule_(schedule), next_slot_(start.first_slot), first_unit_(start.first_unit) {}

  /// For the unit that has just been found, and those after it.
  OCTAVO_HOST_DEVICE Bookmark bookmark() const { return {next_slot_ - Lanes::kCount, first_unit_}; }

  /// Starts at the window that holds `unit`. Lane `i` gives the units in window `i`.
  OCTAVO_HOST_DEVICE void start_at(std::uint32_t unit, std::uint32_t window_units) {
    const std::uint32_t end = Lanes::running_sum(window_units);
    const int window = Lanes::min(unit < end ? Lanes::index() : Lanes::kCount - 1);
    next_slot_ = window * Lanes::kCount;
    first_unit_ = Lanes::from(window, end - window_units);
  }

  /// Slides the window on until it holds `unit`. False if there is no such unit.
  OCTAVO_HOST_DEVICE bool seek(std::uint32_t unit) {
    while (unit - first_unit_ >= window_units_) {
      if (next_slot_ >= schedule_.groups().slots()) return false;
      first_unit_ += window_units_;
      group_ = schedule_.groups().at(next_slot_ + Lanes::index());
      next_slot_ += Lanes::kCount;
      end_ = Lanes::running_sum(schedule_.units_of(group_, kList));
      window_units_ = Lanes::from(Lanes::kCount - 1, end_);
    }
    return true;
  }

  /// The place of `unit`, which has just been found.
  OCTAVO_HOST_DEVICE Place place_of(std::uint32_t unit) const {
    const std::uint32_t offset = unit - first_unit_;
    const int owner = Lanes::min(offset < end_ ? Lanes::index() : Lanes::kCount);
    const Group group{Lanes::from(owner, group_.expert), Lanes::from(owner, group_.first_row),
                      Lanes::from(owner, group_.rows)};
    const std::uint32_t start = Lanes::from(owner, end_) - schedule_.units_of(group, List::all);
    return {group, static_cast<int>(offset - start)};
  }

 private:
  const GroupedSchedule& schedule_;
  int next_slot_;
  std::uint32_t first_unit_;  ///< The window's. The counts below start from it.
  std::uint32_t window_units_ = 0;
  Group group_;
  std::uint32_t end_ = 0;  ///< Where this lane's group ends.
};

/// Merges the light and the heavy units evenly into one row of work indices, so that memory and the
/// tensor cores are busy at the same time.
class Mix {
 public:
  OCTAVO_HOST_DEVICE Mix(int light, int heavy)
      : light_(light),
        heavy_(heavy),
        // Any share would give each unit one work index, so its rounding does not matter.
        share_(static_cast<std::uint32_t>(0x1p31F * static_cast<float>(heavy) /
                                          (static_cast<float>(light + heavy) + 0.5F))) {}

  OCTAVO_HOST_DEVICE int size() const { return light_ + heavy_; }

  /// The units of a list that come before a work index. Its own unit, if in that list, has this
  /// number.
  OCTAVO_HOST_DEVICE int before(int work, List list) const {
    const int even =
        static_cast<int>(std::uint64_t{share_} * static_cast<std::uint32_t>(work) >> 31);
    const int capped = even < heavy_ ? even : heavy_;
    const int heavy = capped > work - light_ ? capped : work - light_;
    return list == List::heavy ? heavy : work - heavy;
  }

  OCTAVO_HOST_DEVICE List list_of(int work) const {
    return before(work + 1, List::heavy) > before(work, List::heavy) ? List::heavy : List::light;
  }

 private:
  int light_;
  int heavy_;
  std::uint32_t share_;
};

/// Reads one cluster's work indices, which rise.
template <class Lanes>
class WorkReader {
 public:
  OCTAVO_HOST_DEVICE WorkReader(const GroupedSchedule& schedule, const Mix& mix)
      : mix_(mix), light_(schedule), heavy_(schedule) {}

  /// A shortcut to the first work index. Lane `i` gives each list's units in window `i`.
  OCTAVO_HOST_DEVICE void start_at(int work, std::uint32_t light, std::uint32_t heavy) {
    light_.start_at(mix_.before(work, List::light), light);
    heavy_.start_at(mix_.before(work, List::heavy), heavy);
  }

  OCTAVO_HOST_DEVICE Place place_of(int work) {
    const List list = mix_.list_of(work);
    const int unit = mix_.before(work, list);
    // The unit is missing only if the counts change under the kernel.
    if (list == List::heavy) return heavy_.seek(unit) ? heavy_.place_of(unit) : Place{};
    return light_.seek(unit) ? light_.place_of(unit) : Place{};
  }

 private:
  Mix mix_;
  UnitCursor<Lanes, List::light> light_;
  UnitCursor<Lanes, List::heavy> heavy_;
};

}  // namespace octavo::plan
