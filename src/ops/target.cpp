#include "ops/target.hpp"

#include <cstddef>
#include <cstdlib>
#include <optional>
#include <string>
#include <string_view>

#include "cpu/backend.hpp"
#include "cuda/backend.hpp"
#include "octavo/error.hpp"
#include "ops/validate.hpp"

namespace octavo::ops {
namespace {

/// The value that an environment variable names, if it is set.
template <class Enum>
std::optional<Enum> forced(const char* variable, const auto& names) {
  const char* value = std::getenv(variable);
  if (value == nullptr || *value == '\0') return std::nullopt;
  for (std::size_t i = 0; i < names.size(); ++i) {
    if (std::string_view(value) == names[i]) return static_cast<Enum>(i);
  }
  std::string expected = names.front();
  for (std::size_t i = 1; i < names.size(); ++i) {
    expected.append(i + 1 < names.size() ? ", " : " or ").append(names[i]);
  }
  refuse({variable}, "expected ", expected, ", got '", value, "'");
}

Target cpu_target(std::optional<Backend> backend) {
  if (backend == Backend::reference) return {};
  // Otherwise a test of that back end could pass on the CPU unnoticed.
  if (backend && is_gpu(*backend) && !gpu::has_driver()) {
    throw DeviceError(
        std::string("OCTAVO_BACKEND asks for ") + name_of(*backend) + ", but " +
        (gpu::is_built() ? "this machine has no CUDA driver" : "this build is CPU-only"));
  }
  const auto isa = forced<CpuIsa>("OCTAVO_CPU_ISA", kCpuIsaNames);
  if (isa && *isa != cpu::newest_isa(*isa)) {
    throw DeviceError(std::string("OCTAVO_CPU_ISA asks for ") + name_of(*isa) +
                      ", but this processor and system run nothing after " +
                      name_of(cpu::newest_isa()));
  }
  return {.backend = Backend::cpu, .isa = isa ? *isa : cpu::fastest_isa()};
}

Target gpu_target(std::optional<Backend> backend, int index) {
  const int architecture = gpu::architecture_of(index);
  const auto unable = [&](const std::string& need) {
    return DeviceError(need + ", but device " + std::to_string(index) + " is sm" +
                       std::to_string(architecture));
  };
  if (architecture < 80) throw unable("Octavo needs sm80 or later");
  // wgmma exists on sm90 alone: later architectures dropped it.
  const bool hopper = architecture == 90;
  if (backend == Backend::sm90 && !hopper) throw unable("OCTAVO_BACKEND asks for sm90");
  const bool takes_sm90 = hopper && backend != Backend::sm80;
  Target target = gpu::target_of(index, takes_sm90);
  target.backend = takes_sm90 ? Backend::sm90 : Backend::sm80;
  return target;
}

}  // namespace

Target target_of(const Context& context) {
  const auto backend = forced<Backend>("OCTAVO_BACKEND", kBackendNames);
  return context.kind == DeviceKind::cpu ? cpu_target(backend)
                                         : gpu_target(backend, context.device_index);
}

}  // namespace octavo::ops
