// Operators that describe the build and its choices, for the command line.
#include <cstdint>
#include <string>

#include "cpu/backend.hpp"
#include "cuda/backend.hpp"
#include "numeric/integer.hpp"
#include "ops/target.hpp"
#include "plan/plan.hpp"
#include "tensor.hpp"

namespace octavo::binding {
namespace {

bool has_cuda() { return gpu::is_built(); }

/// Device -1 is the CPU.
Target target_of(std::int64_t device) {
  return ops::target_of(device < 0 ? Context{} : Context::cuda(static_cast<int>(device)));
}

std::string backend(std::int64_t device) { return name_of(target_of(device).backend); }

std::string cpu_isa() { return name_of(target_of(-1).isa); }

/// All that this processor runs.
std::string cpu_isas() {
  std::string names = name_of(CpuIsa::portable);
  for (std::size_t i = 1; i <= static_cast<std::size_t>(cpu::newest_isa()); ++i) {
    names += std::string(" ") + kCpuIsaNames.at(i);
  }
  return names;
}

std::string formats() {
  std::string names;
  for (const auto& description : format::kDescriptions)
    names += std::string(description.name) + ' ';
  return names;
}

/// The plan for contiguous operands with 128 x 128 blocks. With no device, an H100's.
std::string plan_for_shape(std::int64_t m, std::int64_t n, std::int64_t k,
                           std::optional<std::int64_t> device) {
  if (std::min({m, n, k}) < 0 || std::max({m, n, k}) > kMaxExtent) {
    ops::refuse({"shape"}, "expected extents from 0 to 2^31 - 1, got ", m, ", ", n, ", ", k);
  }
  return describe(plan::best_plan(Problem::of_shape(m, n, k), device ? target_of(*device) : kH100));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(octavo, library) {
  library.def("has_cuda() -> bool");
  library.def("backend(int device) -> str");
  library.def("formats() -> str");
  library.def("cpu_isa() -> str");
  library.def("cpu_isas() -> str");
  library.def("plan_for_shape(int m, int n, int k, int? device) -> str");
}

STABLE_TORCH_LIBRARY_IMPL(octavo, CompositeExplicitAutograd, library) {
  library.impl("has_cuda", TORCH_BOX(&has_cuda));
  library.impl("backend", TORCH_BOX(&backend));
  library.impl("formats", TORCH_BOX(&formats));
  library.impl("cpu_isa", TORCH_BOX(&cpu_isa));
  library.impl("cpu_isas", TORCH_BOX(&cpu_isas));
  library.impl("plan_for_shape", TORCH_BOX(&plan_for_shape));
}

}  // namespace octavo::binding
