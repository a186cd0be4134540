// How the operators' `format` argument describes INT4, MXFP4 and NVFP4.
#pragma once

#include <cstdint>
#include <string_view>

#include "octavo/four_bit.hpp"

namespace octavo::binding {

/// Its low byte is an index into the table of formats. The rest holds a `FourBitFormat` but for the
/// group size, as arguments of their own would slow every call.
inline constexpr std::int64_t kFormatIndexMask = 0xFF;

FourBitFormat four_bit_format_of(std::string_view name, std::int64_t format,
                                 std::int64_t group_size);

}  // namespace octavo::binding
