// An instruction set's table of kernels.
//
// Each set's file is compiled with its own flags. If it emitted a function that other files also
// emit, the linker could choose that copy for a processor that cannot run it. So `Isa` is local to
// its file, and every kernel is flattened. A test checks the objects' symbols.
#pragma once

#include "cpu/kernels.hpp"
#include "cpu/loops/codes.hpp"
#include "cpu/loops/fp8.hpp"
#include "cpu/loops/rows.hpp"
#include "cpu/loops/w4a8.hpp"

namespace octavo::cpu {

template <class Isa>
consteval Kernels kernels_for() {
  using Rows = RowLoops<Isa>;
  using Codes = CodeLoops<Isa>;
  using Fp8s = Fp8Loops<Isa>;
  using W4A8s = W4A8Loops<Isa>;
  return {.rows = {Rows::load, Rows::store, Codes::amax, Codes::encode, Rows::sum,
                   Rows::sum_of_squares, Rows::gate, Rows::add_weighted},
          .fp8 = {Fp8s::widen_weights, Fp8s::widen_tokens, Fp8s::multiply},
          .w4a8 = {W4A8s::arrange, W4A8s::multiply, W4A8s::finish}};
}

}  // namespace octavo::cpu
