// An instruction set's table of kernels.
//
// Each set's file is compiled with its own flags. If it emitted a function that other files also
// emit, the linker could choose that copy for a processor that cannot run it. So `Isa` is local to
// its file, and every kernel is flattened. A test checks the objects' symbols.
#pragma once

#include <type_traits>

#include "cpu/decoders/table.hpp"
#include "cpu/kernels.hpp"
#include "cpu/loops/codes.hpp"
#include "cpu/loops/dots.hpp"
#include "cpu/loops/operands.hpp"
#include "cpu/loops/rows.hpp"
#include "cpu/loops/w4a8.hpp"

namespace octavo::cpu {

template <class Isa, class Codes>
constexpr ByTokens<DotKernels> dots_for() {
  using Wide = DotLoops<Isa, Fp32Operands<Isa>>;
  using Narrow = std::conditional_t<Isa::kHasBf16, DotLoops<Isa, Bf16Operands<Isa>>, Wide>;
  using Exact = DotLoops<Isa, IntOperands<Isa>>;
  const auto with = []<class Loops>(Loops, decltype(DotKernels::widen_tokens) widen_tokens) {
    return DotKernels{Loops::kChannels, Loops::kSpanCols, Loops::template widen_weights<Codes>,
                      widen_tokens, Loops::multiply};
  };
  ByTokens<DotKernels> dots{.bf16 = with(Narrow{}, Narrow::template widen_floats<Bf16>),
                            .fp16 = with(Wide{}, Wide::template widen_floats<Fp16>),
                            .fp32 = with(Wide{}, Wide::template widen_floats<Fp32>)};
  if constexpr (Codes::kDescription.byte_tokens == DType::int8) {
    dots.int8 = with(Exact{}, Exact::template widen_codes<format::Int8Codes>);
  } else {
    dots.fp8 = with(Narrow{}, Narrow::template widen_codes<format::Fp8Codes>);
  }
  return dots;
}

template <class Isa>
consteval Kernels kernels_for() {
  using Row = RowLoops<Isa>;
  using Code = CodeLoops<Isa>;
  using W4A8 = W4A8Loops<Isa>;
  return {.rows = {Row::load, Row::store, Code::amax, Code::encode, Row::sum, Row::sum_of_squares,
                   Row::gate, Row::add_weighted, Row::finish},
          .dots = for_each_decoder<ByTokens<DotKernels>>(
              []<class Codes>(Codes) { return dots_for<Isa, Codes>(); }),
          .w4a8 = {W4A8::arrange, W4A8::multiply}};
}

}  // namespace octavo::cpu
