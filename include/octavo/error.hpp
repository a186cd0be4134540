// What the operations throw.
#pragma once

#include <stdexcept>

namespace octavo {

/// The call was refused and nothing was written. The message names the argument.
class InvalidArgument : public std::invalid_argument {
 public:
  using std::invalid_argument::invalid_argument;
};

/// The device cannot run the call, or CUDA reported a failure.
class DeviceError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace octavo
