// Descriptors for the tensor memory accelerator (TMA).
#pragma once

#include <cuda.h>

#include "octavo/matrix.hpp"

namespace octavo::gpu {

/// The piece of a matrix that one copy moves.
struct Box {
  int rows = 0;
  int cols = 0;
  bool swizzled = true;  ///< Over the box's width, which must then be 64 or 128 bytes.
};

/// For a matrix of 8- or 16-bit elements with 16-byte-aligned rows, on the current device.
/// Beyond the matrix's edges, loads give zeros and stores do nothing.
CUtensorMap make_tensor_map(const ConstMatrix& matrix, const Box& box);

}  // namespace octavo::gpu
