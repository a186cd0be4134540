// The choice of an instruction set, and of threads.
#include <algorithm>
#include <array>
#include <cstddef>

#ifdef OCTAVO_X86
#include <sys/syscall.h>
#include <unistd.h>
#endif

#include "cpu/amx/kernels.hpp"
#include "cpu/backend.hpp"
#include "cpu/kernels.hpp"
#include "cpu/threads.hpp"

namespace octavo::cpu {
namespace {

#ifdef OCTAVO_X86
/// AMX takes over matmuls, and leaves the rest to AVX-512.
constexpr std::array kTables = {&kPortableKernels, &kAvx2Kernels, &kAvx512Kernels,
                                &kAvx512Bf16Kernels, &kAvx512Kernels};
constexpr const amx::Kernels* kAmxTable = &amx::kKernels;

/// The compiler's tests also ask whether the operating system saves the registers.
CpuIsa processors_isa() {
  __builtin_cpu_init();
  if (!__builtin_cpu_supports("x86-64-v3")) return CpuIsa::portable;
  if (!__builtin_cpu_supports("x86-64-v4") || !__builtin_cpu_supports("avx512vnni")) {
    return CpuIsa::avx2;
  }
  if (!__builtin_cpu_supports("avx512bf16") || !__builtin_cpu_supports("avx512vbmi")) {
    return CpuIsa::avx512;
  }
  const bool has_amx = __builtin_cpu_supports("amx-bf16") && __builtin_cpu_supports("amx-int8");
  return has_amx ? CpuIsa::amx : CpuIsa::avx512_bf16;
}

/// Linux grants AMX to a whole process. It refuses before version 5.16, and if a thread's signal
/// stack is too small for the registers.
bool may_use_amx() {
  constexpr int kRequestPermission = 0x1023;  // ARCH_REQ_XCOMP_PERM, which older headers lack.
  constexpr int kTileData = 18;
  static const bool granted = syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
  return granted;
}
#else
constexpr std::array kTables = {&kPortableKernels};
constexpr const amx::Kernels* kAmxTable = nullptr;

CpuIsa processors_isa() { return CpuIsa::portable; }
bool may_use_amx() { return false; }
#endif

}  // namespace

CpuIsa newest_isa(CpuIsa limit) {
  const CpuIsa newest = std::min(processors_isa(), limit);
  return newest == CpuIsa::amx && !may_use_amx() ? CpuIsa::avx512_bf16 : newest;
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
      amx(isa == CpuIsa::amx ? kAmxTable : nullptr),
      executor(context.executor != nullptr ? *context.executor : own_pool()) {}

}  // namespace octavo::cpu
