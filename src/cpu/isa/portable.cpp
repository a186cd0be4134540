// For any little-endian processor. This file also says what each instruction set must provide.
#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>

#include "cpu/loops/table.hpp"

namespace octavo::cpu {
namespace {

static_assert(std::endian::native == std::endian::little);

struct Portable {
  using Floats = Vector<float, 16>;
  using Ints = Vector<std::int32_t, 16>;
  using Bytes = Vector<std::int8_t, 16>;
  using Words = Vector<std::uint32_t, 32>;

  /// The most tokens whose sums stay in registers.
  static constexpr int kFloatTokens = 2;
  static constexpr int kIntTokens = 2;
  static constexpr int kW4A8Tokens = 2;

  /// A vector of `Bf16` or `Fp16` values.
  template <class Format>
  static Floats widen(Format /*format*/, const std::uint16_t* values) {
    std::array<float, 4> wide;
    std::transform(values, values + wide.size(), wide.begin(), Format::decode);
    return std::bit_cast<Floats>(wide);
  }

  /// As many bytes as a vector has words.
  static Ints widen(const std::uint8_t* bytes) {
    return Ints{bytes[0], bytes[1], bytes[2], bytes[3]};
  }
  static auto widen_to_halves(const std::uint8_t* bytes) {
    return Vector<std::uint16_t, 8>{bytes[0], bytes[1], bytes[2], bytes[3]};
  }

  /// To even, for values below 2^22. The sum's last place is 1, so the adder rounds.
  static Ints nearest(Floats values) {
    constexpr float kRounder = 0x1.8p23F;
    return Ints(values + kRounder) - std::bit_cast<int>(kRounder);
  }

  /// In order, and saturating.
  static Bytes narrow(const std::array<Ints, 4>& ints) {
    const auto wide = std::bit_cast<std::array<std::int32_t, sizeof(Bytes)>>(ints);
    std::array<std::int8_t, sizeof(Bytes)> bytes;
    for (std::size_t i = 0; i < bytes.size(); ++i) {
      bytes[i] = static_cast<std::int8_t>(std::clamp(wide[i], -128, 127));
    }
    return std::bit_cast<Bytes>(bytes);
  }

  /// A vector whose lane `i` is `lane(i)`, and one with the same bytes in every lane.
  static Bytes join(auto lane) { return lane(0); }
  static Bytes repeat_lane(const void* bytes) { return load_as<Bytes>(bytes); }

  /// The largest table that `look_up(table, indices)` takes, if there is such a function.
  static constexpr int kTableBytes = 0;

  /// Whether there is a `look_up_wide(table, indices)`, for 32 entries of 16 or 32 bits. Indices
  /// are as wide, and only their low five bits count.
  static constexpr bool kHasWideTables = false;

  /// Whether there is an `add_bf16_products`, which adds two products to each sum.
  static constexpr bool kHasBf16 = false;
  static Floats add_products(Floats sums, Floats a, Floats b) { return sums + a * b; }

  /// Each sum gains the products of its word's operands, which are within the range of int8. As
  /// bytes, the weights would be unsigned.
  using IntOperand = std::int16_t;
  static Ints add_int_products(Ints sums, Bytes weights, Bytes tokens) {
    using Shorts = Vector<IntOperand, sizeof(Bytes)>;
    const auto products = Ints(Shorts(weights) * Shorts(tokens));
    return sums + (products << 16 >> 16) + (products >> 16);
  }

  static constexpr bool kHasFma = false;  ///< Whether `add_scaled` rounds only once.
  static Floats add_scaled(Floats sums, Floats partial, float scale) {
    return sums + partial * scale;
  }

  /// Each word of `partial` gains its four unsigned `codes` times its four signed `tokens`. How it
  /// holds them matters only to `add_scaled`: here, as two sums of 16 bits.
  static Words add_byte_products(const Words& partial, const Words& codes, const Words& tokens) {
    using Shorts = Vector<std::int16_t, sizeof(Words)>;
    using Bits = Vector<std::uint16_t, sizeof(Words)>;
    const Shorts even = Shorts(codes & 0x00FF'00FF) * (Shorts(Bits(tokens) << 8) >> 8);
    const Shorts odd = (Shorts(codes) >> 8) * (Shorts(tokens) >> 8);
    return Words(Shorts(partial) + even + odd);
  }

  /// A group's scale, in the form that `add_scaled` takes.
  static std::uint32_t scale_word(std::int8_t scale) { return static_cast<std::uint32_t>(scale); }

  static Words add_scaled(const Words& sums, const Words& partial, const Words& scales) {
    using Signed = Vector<std::int32_t, sizeof(Words)>;
    return sums + Words((Signed(partial << 16) >> 16) + (Signed(partial) >> 16)) * scales;
  }
};

}  // namespace

constexpr Kernels kPortableKernels = kernels_for<Portable>();

}  // namespace octavo::cpu
