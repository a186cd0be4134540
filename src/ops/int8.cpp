#include "octavo/int8.hpp"

#include "ops/quantize.hpp"
#include "ops/steps.hpp"
#include "ops/target.hpp"

namespace octavo {
namespace {

/// For a quantiser that makes `cols` codes from each row of `source`.
void check_output(const ops::NamedMatrix& source, std::int64_t cols, const Int8Rows& out,
                  const Int8Options& options) {
  const ops::NamedMatrix codes{{"out", "codes"}, out.codes};
  ops::check_floats(source.name, source.matrix);
  ops::check_shape(codes.name, out.codes, source.matrix.rows, cols);
  ops::check_int8_rows("out", out);
  ops::check_writable(codes.name, out.codes, {source});
  ops::check_writable({"out", "scales"}, out.scales, {source, codes});
  ops::check_writable({"out", "sums"}, out.sums, {source, codes, {{"out", "scales"}, out.scales}});
  ops::check_floor(options.floor);
}

/// A row with no values still has a scale.
template <class Source>
void run(const Source& source, const Int8Rows& out, const Int8Options& options,
         const Context& context) {
  const Target target = ops::target_of(context);
  if (out.codes.rows > 0)
    ops::run_step(Int8Step<Source>{source, out, options.floor}, target, context);
}

}  // namespace

void quantize_int8(const ConstMatrix& x, const Int8Rows& out, const Int8Options& options,
                   const Context& context) {
  check_output({{"x"}, x}, x.cols, out, options);
  run(x, out, options, context);
}

void silu_mul_quantize_int8(const ConstMatrix& gate_up, const Int8Rows& out,
                            const SiluMulInt8Options& options, const Context& context) {
  const Gating source = ops::check_gating(gate_up, options.limit);
  check_output({{"gate_up"}, gate_up}, gate_up.cols / 2, out, options.quantize);
  run(source, out, options.quantize, context);
}

void rms_norm_quantize_int8(const ConstMatrix& x, const ConstMatrix& weight, const Int8Rows& out,
                            const RmsNormInt8Options& options, const Context& context) {
  check_output({{"x"}, x}, x.cols, out, options.quantize);
  const Norming source = ops::check_norming(x, weight, options.residual, options.epsilon,
                                            {{{"out", "codes"}, out.codes},
                                             {{"out", "scales"}, out.scales},
                                             {{"out", "sums"}, out.sums}});
  run(source, out, options.quantize, context);
}

}  // namespace octavo
