// AVX2, FMA and F16C. portable.cpp says what each member means.
#include <immintrin.h>

#include <array>
#include <cstdint>

#include "cpu/loops/table.hpp"

namespace octavo::cpu {
namespace {

struct Avx2 {
  using Floats = Vector<float, 32>;
  using Ints = Vector<std::int32_t, 32>;
  using Bytes = Vector<std::int8_t, 32>;
  using Words = Vector<std::uint32_t, 32>;
  using Shorts = Vector<std::uint16_t, 32>;

  static constexpr int kFloatTokens = 3;
  static constexpr int kIntTokens = 2;
  static constexpr int kW4A8Tokens = 4;

  static Floats widen(Bf16 /*format*/, const std::uint16_t* values) {
    return Floats(Words(_mm256_cvtepu16_epi32(load_as<__m128i>(values))) << 16);
  }

  static Floats widen(Fp16 /*format*/, const std::uint16_t* values) {
    return _mm256_cvtph_ps(load_as<__m128i>(values));
  }

  static Ints widen(const std::uint8_t* bytes) {
    return Ints(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load_as<std::int64_t>(bytes))));
  }

  static auto widen_to_halves(const std::uint8_t* bytes) {
    return Vector<std::uint16_t, 16>(
        _mm_cvtepu8_epi16(_mm_cvtsi64_si128(load_as<std::int64_t>(bytes))));
  }

  static Ints nearest(Floats values) { return Ints(_mm256_cvtps_epi32(values)); }

  /// Packing works within each 16 bytes.
  static Bytes narrow(const std::array<Ints, 4>& ints) {
    const auto shorts = [&](int i) {
      return _mm256_packs_epi32(__m256i(ints[i]), __m256i(ints[i + 1]));
    };
    const auto quads = Ints(_mm256_packs_epi16(shorts(0), shorts(2)));
    return Bytes(__builtin_shufflevector(quads, quads, 0, 4, 1, 5, 2, 6, 3, 7));
  }

  static Bytes join(auto lane) {
    return Bytes(_mm256_set_m128i(__m128i(lane(1)), __m128i(lane(0))));
  }

  static Bytes repeat_lane(const void* bytes) {
    return Bytes(_mm256_broadcastsi128_si256(load_as<__m128i>(bytes)));
  }

  static constexpr int kTableBytes = 16;
  static Bytes look_up(const std::array<std::uint8_t, kTableBytes>& table, Bytes indices) {
    return Bytes(_mm256_shuffle_epi8(__m256i(repeat_lane(table.data())), __m256i(indices)));
  }

  static constexpr bool kHasWideTables = false;

  static constexpr bool kHasBf16 = false;
  static Floats add_products(Floats sums, Floats a, Floats b) {
    return _mm256_fmadd_ps(a, b, sums);
  }

  /// Products of whole bytes would saturate.
  using IntOperand = std::int16_t;
  static Ints add_int_products(Ints sums, Bytes weights, Bytes tokens) {
    return sums + Ints(_mm256_madd_epi16(__m256i(weights), __m256i(tokens)));
  }

  static constexpr bool kHasFma = true;
  static Floats add_scaled(Floats sums, Floats partial, float scale) {
    return add_products(sums, partial, broadcast<Floats>(scale));
  }

  /// As two sums of 16 bits.
  static Words add_byte_products(Words partial, Words codes, Words tokens) {
    return Words(Shorts(partial) + Shorts(_mm256_maddubs_epi16(__m256i(codes), __m256i(tokens))));
  }

  static std::uint32_t scale_word(std::int8_t scale) {
    return static_cast<std::uint16_t>(scale) * 0x1'0001U;
  }

  static Words add_scaled(Words sums, Words partial, Words scales) {
    return sums + Words(_mm256_madd_epi16(__m256i(partial), __m256i(scales)));
  }
};

}  // namespace

constexpr Kernels kAvx2Kernels = kernels_for<Avx2>();

}  // namespace octavo::cpu
