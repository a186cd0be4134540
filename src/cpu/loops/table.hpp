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
#include "cpu/loops/record_reader.hpp"
#include "cpu/loops/records.hpp"
#include "cpu/loops/rows.hpp"
#include "cpu/loops/w4a8.hpp"

namespace octavo::cpu {

/// `make(operands, tokens)` for each type of token that multiplies the format.
template <class Entry, class Isa, class Codes>
constexpr ByTokens<Entry> for_each_token_type(auto make) {
  using Wide = Fp32Operands<Isa>;
  using Narrow = std::conditional_t<Isa::kHasBf16, Bf16Operands<Isa>, Wide>;
  const auto floats = [&]<class Operands, class Format>(Operands operands, Format) {
    using Loops = DotLoops<Isa, Operands>;
    return make(operands, {Loops::kSpanCols, Loops::template widen_floats<Format>});
  };
  const auto codes = [&]<class Operands, class Tokens>(Operands operands, Tokens) {
    using Loops = DotLoops<Isa, Operands>;
    return make(operands, {Loops::kSpanCols, Loops::template widen_codes<Tokens>});
  };
  ByTokens<Entry> entries{.bf16 = floats(Narrow{}, Bf16{}),
                          .fp16 = floats(Wide{}, Fp16{}),
                          .fp32 = floats(Wide{}, Fp32{})};
  if constexpr (Codes::kDescription.byte_tokens == DType::int8) {
    entries.int8 = codes(IntOperands<Isa>{}, format::Int8Codes{});
  } else {
    entries.fp8 = codes(Narrow{}, format::Fp8Codes{});
  }
  return entries;
}

template <class Isa, class Codes>
constexpr ByTokens<DotKernels> dots_for() {
  return for_each_token_type<DotKernels, Isa, Codes>(
      []<class Operands>(Operands, TokenKernels tokens) {
        using Loops = DotLoops<Isa, Operands>;
        return DotKernels{tokens, Loops::kChannels, Loops::template widen_weights<Codes>,
                          Loops::multiply};
      });
}

template <class Isa, class Codes>
constexpr ByTokens<RecordKernels> records_for() {
  return for_each_token_type<RecordKernels, Isa, Codes>(
      []<class Operands>(Operands, TokenKernels tokens) {
        using Loops = RecordLoops<Isa, Operands>;
        return RecordKernels{tokens, Loops::kChannels, Decoder<Codes>::kUnit,
                             RecordReader<Isa>::read, Loops::template multiply<Codes>};
      });
}

template <class Isa>
consteval Kernels kernels_for() {
  using Row = RowLoops<Isa>;
  using Code = CodeLoops<Isa>;
  using W4A8 = W4A8Loops<Isa>;
  return {.rows = {Row::load, Row::store, Code::amax, Code::encode, Row::sum_of_squares, Row::gate,
                   Row::any_gate, Row::add_weighted, Row::add_rectified, Row::finish},
          .dots = for_each_decoder<ByTokens<DotKernels>>(
              []<class Codes>(Codes) { return dots_for<Isa, Codes>(); }),
          .records = for_each_decoder<ByTokens<RecordKernels>, Storage::records>(
              []<class Codes>(Codes) { return records_for<Isa, Codes>(); }),
          .w4a8 = {W4A8::arrange, W4A8::multiply}};
}

}  // namespace octavo::cpu
