// Descriptors for the tensor memory accelerator (TMA).
#pragma once

#include <cuda.h>

#include <cstdint>

#include "format/description.hpp"
#include "octavo/matrix.hpp"

namespace octavo::gpu {

/// The piece of a matrix that one copy moves.
struct Box {
  int rows = 0;
  int cols = 0;
  bool swizzled = true;      ///< Over the box's width, which must then be 32, 64 or 128 bytes.
  bool reads_ahead = false;  ///< A miss brings 256 bytes into L2, and not 128.
  int matrices = 1;          ///< Of a stack.
};

/// How many like matrices a map covers, and the elements from one to the next.
struct Stack {
  int count = 1;
  std::int64_t stride = 0;
};

inline constexpr int kPackedElementBytes = 8;  ///< A box is at most 256 elements wide.

/// The codes as TMA sees them. Packed ones have a *line* for several channels, of wide elements.
ConstMatrix in_lines(const Weights& weights);
Stack stack_of(const Weights& weights);

/// For matrices with 16-byte-aligned rows, on the current device.
/// Beyond a matrix's edges, loads give zeros and stores do nothing.
CUtensorMap make_tensor_map(const ConstMatrix& matrix, const Box& box, const Stack& stack = {});

}  // namespace octavo::gpu
