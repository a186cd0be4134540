// One element of a matrix of floats or codes, as fp32.
#pragma once

#include <cstdint>

#include "numeric/minifloat.hpp"
#include "numeric/view.hpp"
#include "octavo/matrix.hpp"

namespace octavo::reference {

inline float load(const ConstMatrix& matrix, std::int64_t row, std::int64_t col) {
  switch (matrix.dtype) {
    case DType::fp8: return Fp8::decode(*element<Fp8::Code>(matrix, row, col));
    case DType::int8: return *element<std::int8_t>(matrix, row, col);
    case DType::bf16: return Bf16::decode(*element<Bf16::Code>(matrix, row, col));
    case DType::fp16: return Fp16::decode(*element<Fp16::Code>(matrix, row, col));
    default: return *element<float>(matrix, row, col);
  }
}

inline void store(const Matrix& matrix, std::int64_t row, std::int64_t col, float value) {
  switch (matrix.dtype) {
    case DType::fp8: *element<Fp8::Code>(matrix, row, col) = Fp8::encode(value); break;
    case DType::bf16: *element<Bf16::Code>(matrix, row, col) = Bf16::encode(value); break;
    case DType::fp16: *element<Fp16::Code>(matrix, row, col) = Fp16::encode(value); break;
    default: *element<float>(matrix, row, col) = value; break;
  }
}

}  // namespace octavo::reference
