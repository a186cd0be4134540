#include "ops/host_indices.hpp"

#include <cstdlib>
#include <string_view>

#include "cuda/backend.hpp"
#include "numeric/view.hpp"
#include "ops/validate.hpp"

namespace octavo::ops {
namespace {

bool checks_on_device() {
  const char* value = std::getenv("OCTAVO_CHECK_GROUPS");
  if (value == nullptr || *value == '\0' || std::string_view(value) == "0") return false;
  if (std::string_view(value) == "1") return true;
  refuse({"OCTAVO_CHECK_GROUPS"}, "expected 0 or 1, got '", value, "'");
}

}  // namespace

bool HostIndices::bring(std::initializer_list<ConstMatrix*> matrices) {
  if (context_.kind == DeviceKind::cpu) return true;
  if (!checks_on_device() || gpu::is_capturing(context_)) return false;
  for (ConstMatrix* matrix : matrices) {
    if (is_empty(*matrix)) continue;
    const ConstMatrix span = span_of(*matrix);
    std::vector<std::byte>& copy = copies_.emplace_back(span.cols);
    gpu::copy_to_host(copy, span.data, context_);
    matrix->data = copy.data() + (static_cast<const std::byte*>(matrix->data) -
                                  static_cast<const std::byte*>(span.data));
  }
  return true;
}

}  // namespace octavo::ops
