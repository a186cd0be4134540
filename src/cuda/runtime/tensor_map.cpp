#include "cuda/runtime/tensor_map.hpp"

#include <array>
#include <string>

#include "cuda/runtime/device.hpp"
#include "format/table.hpp"
#include "numeric/view.hpp"
#include "octavo/error.hpp"

namespace octavo::gpu {
namespace {

CUtensorMapDataType type_of_size(int bytes) {
  if (bytes == 1) return CU_TENSOR_MAP_DATA_TYPE_UINT8;
  if (bytes == 2) return CU_TENSOR_MAP_DATA_TYPE_UINT16;
  return bytes == 4 ? CU_TENSOR_MAP_DATA_TYPE_UINT32 : CU_TENSOR_MAP_DATA_TYPE_UINT64;
}

CUtensorMapSwizzle swizzle_over(int bytes) {
  if (bytes == 32) return CU_TENSOR_MAP_SWIZZLE_32B;
  return bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B : CU_TENSOR_MAP_SWIZZLE_128B;
}

}  // namespace

ConstMatrix in_lines(const Weights& weights) {
  const format::Description& description = format::description_of(weights.format);
  const ConstMatrix& codes = weights.codes;
  if (!description.is_packed()) return codes;
  const int joined = description.has_records ? 1 : description.pack_rows;
  return {codes.data, DType::int64, codes.rows / joined, codes.cols * joined / kPackedElementBytes,
          codes.row_stride * joined / kPackedElementBytes};
}

Stack stack_of(const Weights& weights) {
  return {static_cast<int>(weights.experts),
          weights.code_stride / size_of(in_lines(weights).dtype)};
}

CUtensorMap make_tensor_map(const ConstMatrix& matrix, const Box& box, const Stack& stack) {
  static const auto encode = OCTAVO_DRIVER_FUNCTION(cuTensorMapEncodeTiled);
  const int size = size_of(matrix.dtype);
  const std::array extents = {static_cast<cuuint64_t>(matrix.cols),
                              static_cast<cuuint64_t>(matrix.rows),
                              static_cast<cuuint64_t>(stack.count)};
  const std::array pitches = {static_cast<cuuint64_t>(matrix.row_stride * size),
                              static_cast<cuuint64_t>(stack.count > 1 ? stack.stride * size : 0)};
  const std::array box_extents = {static_cast<cuuint32_t>(box.cols),
                                  static_cast<cuuint32_t>(box.rows),
                                  static_cast<cuuint32_t>(box.matrices)};
  const std::array<cuuint32_t, 3> steps = {1, 1, 1};

  CUtensorMap map{};
  const CUresult status = encode(
      &map, type_of_size(size), extents.size(), const_cast<void*>(matrix.data), extents.data(),
      pitches.data(), box_extents.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE,
      box.swizzled ? swizzle_over(box.cols * size) : CU_TENSOR_MAP_SWIZZLE_NONE,
      box.reads_ahead ? CU_TENSOR_MAP_L2_PROMOTION_L2_256B : CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
      CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    throw DeviceError("CUDA refused a tensor map, with error " + std::to_string(status));
  }
  return map;
}

}  // namespace octavo::gpu
