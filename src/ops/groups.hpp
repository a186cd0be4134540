// Checks on groups: on their shapes always, and on their values where the host may read them.
#pragma once

#include <cstdint>
#include <vector>

#include "octavo/context.hpp"
#include "octavo/grouped.hpp"
#include "ops/validate.hpp"
#include "plan/groups.hpp"

namespace octavo::ops {

/// What errors call `groups.values`.
Name values_name(const Groups& groups);

void check_groups(const Groups& groups, std::int64_t experts, std::int64_t rows);

/// A row's expert, which may be -1 for none.
void check_row_id(const Name& name, std::int64_t id, std::int64_t experts, int row);

/// The groups that have rows, from host memory. Refuses what a kernel would clamp or ignore.
std::vector<plan::Group> read_groups(const Groups& groups, int experts, int rows);

/// Refuses as `read_groups` does: on the CPU, and on a GPU if `OCTAVO_CHECK_GROUPS` asks for it.
void check_group_values(const Groups& groups, std::int64_t experts, std::int64_t rows,
                        const Context& context);

}  // namespace octavo::ops
