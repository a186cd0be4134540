// The choice of back end.
#pragma once

#include "octavo/context.hpp"
#include "plan/target.hpp"

namespace octavo::ops {

/// The device's best back end, unless `OCTAVO_BACKEND` names another for that kind of device.
Target target_of(const Context& context);

}  // namespace octavo::ops
