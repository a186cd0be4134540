// The validated arguments of the steps around a matmul. These need no planning.
#pragma once

#include <cstdint>

#include "numeric/host_device.hpp"
#include "numeric/view.hpp"
#include "octavo/int8.hpp"
#include "octavo/matrix.hpp"
#include "octavo/quantize.hpp"

namespace octavo {

/// The output of a `SiluMulStep` or a `DispatchStep` may have the input's type in place of codes.
/// It then has no scales, and the values are only rounded.
OCTAVO_HOST_DEVICE bool has_codes(const Quantized& out) { return out.codes.dtype == DType::fp8; }

/// The values `silu(gate) * up`.
struct Gating {
  ConstMatrix gate_up;
  float limit = 0;  ///< 0 for none.
};

/// The values of RMSNorm.
struct Norming {
  ConstMatrix x;
  Matrix residual;  ///< Null data where there is none.
  ConstMatrix weight;
  float epsilon = 0;
};

struct SiluMulStep {
  Gating source;
  Quantized out;
  ConstMatrix counts;  ///< Null data where every row is wanted.
  QuantizeOptions options;

  bool wants(std::int64_t row) const {
    if (counts.data == nullptr) return true;
    const std::int64_t capacity = out.codes.rows / counts.cols;
    return row % capacity < load_index(counts, 0, row / capacity);
  }
};

struct RmsNormStep {
  Norming source;
  Quantized out;
  QuantizeOptions options;
};

/// `Source` is a plain matrix, or one of the above.
template <class Source>
struct Int8Step {
  Source source;
  Int8Rows out;
  float floor = 0;
};

/// Gives each choice of a local expert a row, sorted by expert, and puts its token there.
struct DispatchStep {
  ConstMatrix x;
  ConstMatrix ids;
  std::int64_t first_expert = 0;
  int experts = 0;
  Quantized out;
  std::int32_t* offsets = nullptr;  ///< `experts + 1` of them.
  std::int32_t* rows = nullptr;     ///< For each token and choice; -1 if it is not local.

  /// -1 if the choice is not local.
  OCTAVO_HOST_DEVICE int expert_of(std::int64_t token, std::int64_t choice) const {
    const std::int64_t id = load_index(ids, token, choice);
    return id >= first_expert && id - first_expert < experts ? static_cast<int>(id - first_expert)
                                                             : -1;
  }

  /// Fills in `offsets` and `rows`, where the host can reach them.
  void sort_on_host() const;
};

/// Adds up each token's rows of `products`, weighted, in the order of its choices.
struct CombineStep {
  ConstMatrix products;
  const std::int32_t* rows = nullptr;
  ConstMatrix weights;
  Matrix out;
};

}  // namespace octavo
