// The choice of an instruction set, and of threads.
#include <array>
#include <cstddef>

#include "cpu/backend.hpp"
#include "cpu/kernels.hpp"
#include "cpu/threads.hpp"

namespace octavo::cpu {
namespace {

#ifdef OCTAVO_X86
constexpr std::array kTables = {&kPortableKernels, &kAvx2Kernels, &kAvx512Kernels,
                                &kAvx512Bf16Kernels};
#else
constexpr std::array kTables = {&kPortableKernels};
#endif

}  // namespace

/// The compiler's tests also ask whether the operating system saves the registers.
CpuIsa newest_isa() {
#ifdef OCTAVO_X86
  __builtin_cpu_init();
  if (!__builtin_cpu_supports("x86-64-v3")) return CpuIsa::portable;
  if (!__builtin_cpu_supports("x86-64-v4") || !__builtin_cpu_supports("avx512vnni")) {
    return CpuIsa::avx2;
  }
  return __builtin_cpu_supports("avx512bf16") ? CpuIsa::avx512_bf16 : CpuIsa::avx512;
#else
  return CpuIsa::portable;
#endif
}

/// Intel's products of bf16 pairs are slower than the two FMAs that they replace.
CpuIsa fastest_isa() {
  const CpuIsa newest = newest_isa();
#ifdef OCTAVO_X86
  if (newest == CpuIsa::avx512_bf16 && __builtin_cpu_is("intel")) return CpuIsa::avx512;
#endif
  return newest;
}

Host::Host(CpuIsa isa, const Context& context)
    : kernels(*kTables.at(static_cast<std::size_t>(isa))),
      executor(context.executor != nullptr ? *context.executor : own_pool()) {}

}  // namespace octavo::cpu
