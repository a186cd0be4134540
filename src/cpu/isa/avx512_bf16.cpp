// AVX-512 with products of bf16 pairs. bf16 holds every FP8 value exactly.
#include "cpu/isa/avx512.hpp"

namespace octavo::cpu {
namespace {

struct WithBf16 : Avx512<WithBf16> {
  /// The order along K does not matter, as both sides have the same.
  static constexpr int kValuesPerWord = 2;
  static void store_words(float* words, Floats low, Floats high) {
    _mm512_store_ps(words, Floats(Words(low) >> 16 | Words(high)));
  }

  static Floats add_products(Floats sums, Floats a, Floats b) {
    return _mm512_dpbf16_ps(sums, __m512bh(a), __m512bh(b));
  }
};

}  // namespace

constexpr Kernels kAvx512Bf16Kernels = kernels_for<WithBf16>();

}  // namespace octavo::cpu
