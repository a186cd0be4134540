// Every format's decoder.
#pragma once

#include <array>
#include <cstdint>
#include <tuple>

#include "cpu/decoders/decoder.hpp"
#include "cpu/decoders/e2m1.hpp"
#include "cpu/decoders/fp8.hpp"
#include "cpu/decoders/int8.hpp"
#include "cpu/decoders/uint4.hpp"
#include "format/table.hpp"

namespace octavo::cpu {

enum class Storage : std::uint8_t { rows, records };

/// `make(codes)` for each format that is stored so, in the order of `Format`. The others have an
/// empty entry.
template <class Entry, Storage kStorage = Storage::rows>
consteval std::array<Entry, format::kCount> for_each_decoder(auto make) {
  const auto entry = [&]<class Codes>(Codes codes) -> Entry {
    constexpr format::Description kFormat = Codes::kDescription;
    if constexpr (kStorage == Storage::rows ? kFormat.is_packed() : !kFormat.has_records) {
      return {};
    } else {
      return make(codes);
    }
  };
  return std::apply([&](auto... codes) { return std::array{entry(codes)...}; }, format::Table{});
}

}  // namespace octavo::cpu
