// AMX, for the matmuls alone. As loops/table.hpp explains, every kernel is local and flattened.
#include <cstddef>

#include "cpu/amx/fp8.hpp"
#include "cpu/amx/kernels.hpp"
#include "cpu/amx/w4a8.hpp"

namespace octavo::cpu::amx {
namespace {

[[gnu::flatten]] void arrange_fp8(const Codes& tokens, int cols, Square* out) {
  arrange_as_bf16(tokens, cols, out);
}

[[gnu::flatten]] void arrange_int8(const Codes& tokens, int cols, Square* out) {
  arrange_as_int8(tokens, cols, out);
}

[[gnu::flatten]] void multiply_fp8(const Panel& panel, const Fp8Strip& strip) {
  multiply<Fp8Format>(panel, strip);
}

[[gnu::flatten]] void multiply_w4a8(const Panel& panel, const W4A8Strip& strip) {
  multiply<W4A8Format>(panel, strip);
}

[[gnu::flatten]] void transpose(void* words, std::ptrdiff_t stride) {
  transpose_in_place(words, stride);
}

}  // namespace

constexpr Kernels kKernels = {arrange_fp8, arrange_int8, multiply_fp8, multiply_w4a8, transpose};

}  // namespace octavo::cpu::amx
