// AMX, for the matmuls alone. As loops/table.hpp explains, every kernel is local and flattened.
#include <cstddef>

#include "cpu/amx/bf16.hpp"
#include "cpu/amx/int8.hpp"
#include "cpu/amx/kernels.hpp"
#include "cpu/amx/w4a8.hpp"
#include "cpu/decoders/table.hpp"

namespace octavo::cpu::amx {
namespace {

[[gnu::flatten]] void arrange_fp8(const Rows& tokens, int cols, Square* out) {
  arrange_codes<format::Fp8Codes>(tokens, cols, out);
}

[[gnu::flatten]] void arrange_int8(const Rows& tokens, int cols, Square* out) {
  arrange_bytes(tokens, cols, out);
}

[[gnu::flatten]] void arrange_bf16(const Rows& tokens, int cols, Square* out) {
  arrange_halves(tokens, cols, out);
}

template <class Codes>
[[gnu::flatten]] void multiply_bf16(const Panel& panel, const ScaledStrip& strip) {
  multiply<Bf16Stages, Codes>(panel, strip);
}

template <class Reader>
[[gnu::flatten]] void multiply_int8(const Panel& panel,
                                    const ExactStrip<typename Reader::Stored>& strip) {
  multiply<Int8Stages, Reader>(panel, strip);
}

template <class Codes>
constexpr FormatKernels kernels_for() {
  if constexpr (Codes::kDescription.byte_tokens == DType::int8) {
    return {multiply_bf16<Codes>, multiply_int8<RowReader<Codes>>};
  } else {
    return {multiply_bf16<Codes>, nullptr};
  }
}

[[gnu::flatten]] void transpose(void* words, std::ptrdiff_t stride) {
  transpose_in_place(words, stride);
}

}  // namespace

constexpr Kernels kKernels = {
    .arrange = {.fp8 = arrange_fp8, .int8 = arrange_int8, .bf16 = arrange_bf16},
    .formats =
        for_each_decoder<FormatKernels>([]<class Codes>(Codes) { return kernels_for<Codes>(); }),
    .multiply_w4a8 = multiply_int8<PackReader>,
    .transpose = transpose};

}  // namespace octavo::cpu::amx
