#include "cpu/isa/avx512.hpp"

namespace octavo::cpu {
namespace {

struct Plain : Avx512<Plain> {};

}  // namespace

constexpr Kernels kAvx512Kernels = kernels_for<Plain>();

}  // namespace octavo::cpu
