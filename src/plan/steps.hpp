// The validated arguments of the quantisers that take a row at a time. These need no planning.
#pragma once

#include <cstdint>

#include "numeric/view.hpp"
#include "octavo/int8.hpp"
#include "octavo/matrix.hpp"
#include "octavo/quantize.hpp"

namespace octavo {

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

}  // namespace octavo
