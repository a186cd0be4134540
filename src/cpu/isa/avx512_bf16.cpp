// AVX-512 with products of bf16 pairs, and VBMI's tables.
#include "cpu/isa/avx512.hpp"
#include "cpu/isa/vbmi.hpp"

namespace octavo::cpu {
namespace {

struct WithBf16 : Avx512<WithBf16> {
  static constexpr int kTableBytes = Vbmi::kTableBytes;
  static Bytes look_up(const auto& table, Bytes indices) { return Vbmi::look_up(table, indices); }

  static constexpr bool kHasBf16 = true;
  static Floats add_bf16_products(Floats sums, Bytes weights, Bytes tokens) {
    return _mm512_dpbf16_ps(sums, __m512bh(weights), __m512bh(tokens));
  }
};

}  // namespace

constexpr Kernels kAvx512Bf16Kernels = kernels_for<WithBf16>();

}  // namespace octavo::cpu
