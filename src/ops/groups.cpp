#include "ops/groups.hpp"

#include <algorithm>
#include <cstddef>
#include <utility>

#include "numeric/view.hpp"
#include "ops/host_indices.hpp"

namespace octavo::ops {
namespace {

using Layout = Groups::Layout;

std::vector<plan::Group> read_runs(const ConstMatrix& ids, int experts) {
  std::vector<plan::Group> runs;
  for (int row = 0; row < ids.cols; ++row) {
    const std::int64_t id = load_index(ids, 0, row);
    check_row_id({"row_ids"}, id, experts, row);
    if (id == -1) continue;
    if (row > 0 && load_index(ids, 0, row - 1) == id) {
      ++runs.back().rows;
    } else if (row % plan::kRunAlignment == 0) {
      runs.push_back({static_cast<int>(id), row, 1});
    } else {
      refuse({"row_ids"}, "expected each run to start on a multiple of ", plan::kRunAlignment,
             ", but expert ", id, " starts in row ", row);
    }
  }
  return runs;
}

}  // namespace

Name values_name(const Groups& groups) {
  if (groups.layout == Layout::row_ids) return {"row_ids"};
  return {groups.layout == Layout::offsets ? "offsets" : "counts"};
}

void check_groups(const Groups& groups, std::int64_t experts, std::int64_t rows) {
  const auto check_length = [](const Name& name, const ConstMatrix& indices, std::int64_t length,
                               const char* each) {
    check_indices(name, indices);
    if (indices.rows != 1) refuse(name, "expected one row, got ", indices.rows);
    if (indices.cols != length) {
      refuse(name, "expected one for each of ", length, each, ", got ", indices.cols);
    }
  };
  if (groups.layout > Layout::row_ids) {
    refuse({"groups", "layout"}, "expected a known layout, got ", static_cast<int>(groups.layout));
  }
  const Name name = values_name(groups);
  if (groups.layout == Layout::ragged) check_length({"starts"}, groups.starts, experts, " experts");
  if (groups.layout == Layout::masked && (experts == 0 ? rows != 0 : rows % experts != 0)) {
    refuse(name, "expected the ", rows, " rows to be shared equally, got ", experts, " experts");
  }
  if (groups.layout == Layout::row_ids) {
    check_length(name, groups.values, rows, " rows");
  } else if (groups.layout == Layout::offsets) {
    const int leading = groups.values.cols == experts + 1 ? 1 : 0;
    check_length(name, groups.values, experts + leading, " experts, or one more");
  } else {
    check_length(name, groups.values, experts, " experts");
  }
}

void check_row_id(const Name& name, std::int64_t id, std::int64_t experts, int row) {
  if (id < -1 || id >= experts) {
    refuse(name, "expected -1 or one of ", experts, " experts, got ", id, " in row ", row);
  }
}

std::vector<plan::Group> read_groups(const Groups& groups, int experts, int rows) {
  if (groups.layout == Layout::row_ids) return read_runs(groups.values, experts);
  const plan::GroupTable table(groups, experts, rows);
  std::vector<plan::Group> found;
  for (int expert = 0; expert < experts; ++expert) {
    const auto [start, count] = table.claim_of(expert);
    if (count == 0) continue;
    const plan::Group group = table.at(expert);
    if (group.first_row != start || group.rows != count) {
      if (groups.layout == Layout::masked) {
        refuse({"counts"}, "expected 0 to ", rows / experts, " rows, but expert ", expert, " has ",
               count);
      }
      const bool bad_start = groups.layout == Layout::ragged && group.first_row != start;
      refuse(bad_start ? Name{"starts"} : values_name(groups), "expected groups within the ", rows,
             " rows, but expert ", expert, " has ", count, " from row ", start);
    }
    found.push_back(group);
  }
  std::ranges::sort(found, {},
                    [](const auto& group) { return std::pair(group.first_row, group.expert); });
  for (std::size_t i = 1; i < found.size(); ++i) {
    if (found[i].first_row < found[i - 1].first_row + found[i - 1].rows) {
      refuse({"starts"}, "expected groups that do not overlap, but expert ", found[i - 1].expert,
             " and expert ", found[i].expert, " share row ", found[i].first_row);
    }
  }
  return found;
}

void check_group_values(const Groups& groups, std::int64_t experts, std::int64_t rows,
                        const Context& context) {
  Groups on_host = groups;
  HostIndices host(context);
  if (!host.bring({&on_host.values})) return;
  if (groups.layout == Layout::ragged) host.bring({&on_host.starts});
  read_groups(on_host, static_cast<int>(experts), static_cast<int>(rows));
}

}  // namespace octavo::ops
