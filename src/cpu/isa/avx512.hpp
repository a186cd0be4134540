// AVX-512 with VNNI. portable.cpp says what each member means.
#pragma once

#include <immintrin.h>

#include <array>
#include <cstdint>

#include "cpu/loops/table.hpp"

namespace octavo::cpu {

/// `Local` is a type of the including file, which keeps these functions there.
template <class Local>
struct Avx512 {
  using Floats = Vector<float, 64>;
  using Ints = Vector<std::int32_t, 64>;
  using Bytes = Vector<std::int8_t, 64>;
  using Words = Vector<std::uint32_t, 64>;

  static constexpr int kFloatTokens = 6;
  static constexpr int kIntTokens = 6;
  static constexpr int kW4A8Tokens = 8;

  static Floats widen(Bf16 /*format*/, const std::uint16_t* values) {
    return Floats(Words(_mm512_maskz_cvtepu16_epi32(kAll, load_as<__m256i>(values))) << 16);
  }

  static Floats widen(Fp16 /*format*/, const std::uint16_t* values) {
    return _mm512_maskz_cvtph_ps(kAll, load_as<__m256i>(values));
  }

  static Ints widen(const std::uint8_t* bytes) {
    return Ints(_mm512_maskz_cvtepu8_epi32(kAll, load_as<__m128i>(bytes)));
  }

  static auto widen_to_halves(const std::uint8_t* bytes) {
    return Vector<std::uint16_t, 32>(_mm256_cvtepu8_epi16(load_as<__m128i>(bytes)));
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

  static Bytes join(auto lane) {
    __m512i lanes = _mm512_castsi128_si512(__m128i(lane(0)));
    lanes = _mm512_inserti32x4(lanes, __m128i(lane(1)), 1);
    lanes = _mm512_inserti32x4(lanes, __m128i(lane(2)), 2);
    return Bytes(_mm512_inserti32x4(lanes, __m128i(lane(3)), 3));
  }

  static Bytes repeat_lane(const void* bytes) {
    return Bytes(_mm512_maskz_broadcast_i32x4(kAll, load_as<__m128i>(bytes)));
  }

  static constexpr int kTableBytes = 16;
  static Bytes look_up(const std::array<std::uint8_t, kTableBytes>& table, Bytes indices) {
    return Bytes(_mm512_shuffle_epi8(__m512i(repeat_lane(table.data())), __m512i(indices)));
  }

  static constexpr bool kHasWideTables = true;
  static Bytes look_up_wide(const std::array<std::uint16_t, 32>& table, Bytes indices) {
    return Bytes(_mm512_permutexvar_epi16(__m512i(indices), load_as<__m512i>(table.data())));
  }
  static Bytes look_up_wide(const std::array<std::uint32_t, 32>& table, Bytes indices) {
    return Bytes(_mm512_permutex2var_epi32(load_as<__m512i>(table.data()), __m512i(indices),
                                           load_as<__m512i>(&table[16])));
  }

  static constexpr bool kHasBf16 = false;
  static Floats add_products(Floats sums, Floats a, Floats b) {
    return _mm512_fmadd_ps(a, b, sums);
  }

  using IntOperand = std::int8_t;
  static Ints add_int_products(Ints sums, Bytes weights, Bytes tokens) {
    return Ints(_mm512_dpbusd_epi32(__m512i(sums), __m512i(weights), __m512i(tokens)));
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
