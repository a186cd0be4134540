// Every format's decoder.
#pragma once

#include <array>
#include <tuple>

#include "cpu/decoders/decoder.hpp"
#include "cpu/decoders/fp8.hpp"
#include "cpu/decoders/int8.hpp"
#include "format/table.hpp"

namespace octavo::cpu {

/// `make(codes)` for each format in plain rows, in the order of `Format`. Packed formats have loops
/// of their own, and an empty entry.
template <class Entry>
consteval std::array<Entry, format::kCount> for_each_decoder(auto make) {
  const auto entry = [&]<class Codes>(Codes codes) -> Entry {
    if constexpr (Codes::kDescription.is_packed()) {
      return {};
    } else {
      return make(codes);
    }
  };
  return std::apply([&](auto... codes) { return std::array{entry(codes)...}; }, format::Table{});
}

}  // namespace octavo::cpu
