// AVX-512 with VNNI. portable.cpp says what each member means.
#pragma once

#include <immintrin.h>

#include <array>
#include <cstdint>
#include <utility>

#include "cpu/loops/table.hpp"

namespace octavo::cpu {

/// `Local` is a type of the including file, which keeps these functions there.
template <class Local>
struct Avx512 {
  using Floats = Vector<float, 64>;
  using Ints = Vector<std::int32_t, 64>;
  using Bytes = Vector<std::int8_t, 64>;
  using Words = Vector<std::uint32_t, 64>;
  using Shorts = Vector<std::uint16_t, 64>;

  static constexpr int kFp8Tokens = 6;
  static constexpr int kW4A8Tokens = 8;

  static Floats widen(Bf16 /*format*/, const std::uint16_t* values) {
    return Floats(Words(_mm512_maskz_cvtepu16_epi32(kAll, load_as<__m256i>(values))) << 16);
  }

  static Floats widen(Fp16 /*format*/, const std::uint16_t* values) {
    return _mm512_maskz_cvtph_ps(kAll, load_as<__m256i>(values));
  }

  static Ints nearest(Floats values) { return Ints(_mm512_maskz_cvtps_epi32(kAll, values)); }

  /// Packing works within each 16 bytes.
  static Bytes narrow(const std::array<Ints, 4>& ints) {
    const auto shorts = [&](int i) {
      return _mm512_packs_epi32(__m512i(ints[i]), __m512i(ints[i + 1]));
    };
    const auto quads = Ints(_mm512_packs_epi16(shorts(0), shorts(2)));
    return Bytes(__builtin_shufflevector(quads, quads, 0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7,
                                         11, 15));
  }

  static std::pair<Floats, Floats> decode(const std::uint8_t* codes) {
    const auto halves =
        __m512i(to_small_halves(Shorts(_mm512_cvtepi8_epi16(load_as<__m256i>(codes)))));
    return {_mm512_maskz_cvtph_ps(kAll, __builtin_shufflevector(halves, halves, 0, 1, 2, 3)),
            _mm512_maskz_cvtph_ps(kAll, __builtin_shufflevector(halves, halves, 4, 5, 6, 7))};
  }

  static constexpr int kValuesPerWord = 1;
  static void store_words(float* words, Floats low, Floats high) {
    _mm512_store_ps(words, low);
    _mm512_store_ps(words + 16, high);
  }

  static Floats add_products(Floats sums, Floats a, Floats b) {
    return _mm512_fmadd_ps(a, b, sums);
  }

  static constexpr bool kHasFma = true;
  static Floats add_scaled(Floats sums, Floats partial, float scale) {
    return add_products(sums, partial, broadcast<Floats>(scale));
  }

  /// As one sum of 32 bits.
  static Words add_byte_products(Words partial, Words codes, Words tokens) {
    return Words(_mm512_dpbusd_epi32(__m512i(partial), __m512i(codes), __m512i(tokens)));
  }

  /// The partial sum fits in its low half, and its high half is multiplied by 0.
  static std::uint32_t scale_word(std::int8_t scale) { return static_cast<std::uint16_t>(scale); }

  static Words add_scaled(Words sums, Words partial, Words scales) {
    return Words(_mm512_dpwssd_epi32(__m512i(sums), __m512i(partial), __m512i(scales)));
  }

 private:
  static constexpr __mmask16 kAll = 0xFFFF;  // GCC 12 warns of the unmasked forms' own header.

  Avx512() = default;
  friend Local;
};

}  // namespace octavo::cpu
