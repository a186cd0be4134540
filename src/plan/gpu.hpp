// What is the same on every GPU.
#pragma once

namespace octavo::plan {

inline constexpr int kWarpSize = 32;
inline constexpr int kSchedulers = 4;          ///< In an SM.
inline constexpr int kRegistersPerLane = 512;  ///< For each scheduler.
inline constexpr int kBankBytes = 128;  ///< One pass over shared memory's banks: a swizzled row.
inline constexpr int kReservedBytesPerBlock = 1024;  ///< Of shared memory, for the driver.

}  // namespace octavo::plan
