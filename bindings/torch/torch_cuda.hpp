// PyTorch's CUDA streams and allocator. CPU-only builds of PyTorch lack these functions, so they
// are looked up on first use rather than linked.
#pragma once

#include <cstddef>
#include <memory>

namespace octavo::binding {

void* current_stream(int device_index);

struct ReturnToAllocator {
  void operator()(std::byte* memory) const;
};

using DeviceMemory = std::unique_ptr<std::byte, ReturnToAllocator>;

/// Memory for the device's current stream, at less host time than a tensor costs. Null unless the
/// device is the current one and has the memory.
DeviceMemory try_allocate(int device_index, std::size_t bytes);

}  // namespace octavo::binding
