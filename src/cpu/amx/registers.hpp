// AMX's instructions. GCC's intrinsics take only literal registers, and hide their reads of memory
// from the optimiser.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "cpu/amx/kernels.hpp"

namespace octavo::cpu::amx {

/// While one lives, all eight registers are whole squares. Other libraries shape them their own
/// way on the same threads, and the system saves 8 KB at each switch until they are released.
class Registers {
 public:
  [[gnu::always_inline]] Registers() {
    static constexpr Shapes kShapes;
    asm volatile("ldtilecfg %0" : : "m"(kShapes));
  }
  [[gnu::always_inline]] ~Registers() { asm volatile("tilerelease"); }

  Registers(const Registers&) = delete;
  Registers& operator=(const Registers&) = delete;

 private:
  struct alignas(kLineBytes) Shapes {
    std::uint8_t palette = 1;
    std::array<std::uint8_t, 15> reserved{};
    std::array<std::uint16_t, 16> line_bytes{64, 64, 64, 64, 64, 64, 64, 64};
    std::array<std::uint8_t, 16> lines{16, 16, 16, 16, 16, 16, 16, 16};
  };
};

template <int kRegister>
[[gnu::always_inline]] inline void clear() {
  asm volatile("tilezero %%tmm%c0" : : "i"(kRegister));
}

template <int kRegister>
[[gnu::always_inline]] inline void load(const void* lines, std::ptrdiff_t stride = kLineBytes) {
  asm volatile("tileloadd (%1,%2), %%tmm%c0"
               :
               : "i"(kRegister), "r"(lines), "r"(stride)
               : "memory");
}

/// For lines that should not push others out of L1.
template <int kRegister>
[[gnu::always_inline]] inline void stream(const void* lines, std::ptrdiff_t stride = kLineBytes) {
  asm volatile("tileloaddt1 (%1,%2), %%tmm%c0"
               :
               : "i"(kRegister), "r"(lines), "r"(stride)
               : "memory");
}

template <int kRegister>
[[gnu::always_inline]] inline void store(void* lines, std::ptrdiff_t stride = kLineBytes) {
  asm volatile("tilestored %%tmm%c0, (%1,%2)"
               :
               : "i"(kRegister), "r"(lines), "r"(stride)
               : "memory");
}

template <int kSums, int kFirst, int kSecond>
[[gnu::always_inline]] inline void add_bf16_products() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kSums), "i"(kFirst), "i"(kSecond));
}

template <int kSums, int kFirst, int kSecond>
[[gnu::always_inline]] inline void add_int8_products() {
  asm volatile("tdpbssd %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kSums), "i"(kFirst), "i"(kSecond));
}

}  // namespace octavo::cpu::amx
