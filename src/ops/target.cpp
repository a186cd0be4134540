#include "ops/target.hpp"

#include <array>
#include <cstdlib>
#include <optional>
#include <string>
#include <string_view>

#include "cuda/backend.hpp"
#include "octavo/error.hpp"
#include "ops/validate.hpp"

namespace octavo::ops {
namespace {

std::optional<Backend> forced_backend() {
  const char* value = std::getenv("OCTAVO_BACKEND");
  if (value == nullptr || *value == '\0') return std::nullopt;
  for (const Backend backend : {Backend::reference, Backend::sm80, Backend::sm90}) {
    if (std::string_view(value) == name_of(backend)) return backend;
  }
  refuse({"OCTAVO_BACKEND"}, "expected reference, sm80 or sm90, got '", value, "'");
}

}  // namespace

const char* name_of(Backend backend) {
  constexpr std::array kNames = {"reference", "sm80", "sm90"};
  return kNames.at(static_cast<std::size_t>(backend));
}

Target target_of(const Context& context) {
  const std::optional<Backend> forced = forced_backend();
  if (context.kind == DeviceKind::cpu) return {};

  const gpu::DeviceInfo device = gpu::device_info(context.device_index);
  const auto unable = [&](const std::string& need) {
    return DeviceError(need + ", but device " + std::to_string(context.device_index) + " is sm" +
                       std::to_string(device.architecture));
  };
  if (device.architecture < 80) throw unable("Octavo needs sm80 or later");
  // wgmma exists on sm90 alone: later architectures dropped it.
  const bool hopper = device.architecture == 90;
  if (forced == Backend::sm90 && !hopper) throw unable("OCTAVO_BACKEND asks for sm90");
  return {.backend = hopper && forced != Backend::sm80 ? Backend::sm90 : Backend::sm80,
          .sm_count = device.sm_count};
}

}  // namespace octavo::ops
