// A mixture-of-experts layer: tokens pass through the quantised experts that they chose.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "octavo/context.hpp"
#include "octavo/grouped.hpp"
#include "octavo/matmul.hpp"
#include "octavo/matrix.hpp"
#include "octavo/weight.hpp"

namespace octavo {

/// The experts that each token chose. Both are `[tokens, choices]`.
struct Routing {
  ConstMatrix ids;      ///< int32 or int64. One that names no local expert adds nothing.
  ConstMatrix weights;  ///< bf16, fp16 or fp32.
};

/// What lies between an expert's two products: `function(gate) * (up + up_offset)`.
struct Gate {
  enum class Function : std::uint8_t {
    silu,       ///< `gate * sigmoid(alpha * gate)`
    gelu_tanh,  ///< GELU's approximation with tanh.
    relu2,      ///< `max(gate, 0)` squared.
  };

  /// The order of the rows in `gate_up`.
  enum class Layout : std::uint8_t {
    halves,       ///< All of the gate, and then all of up.
    interleaved,  ///< Even rows are the gate.
    ungated,      ///< There are only `I` rows, and the value is `function(row)`.
  };

  Function function = Function::silu;
  Layout layout = Layout::halves;
  float alpha = 1;
  float up_offset = 0;
  /// Unless 0, `cap * tanh(value / cap)` takes the value's place, except inside the sigmoid.
  float gate_cap = 0;
  float up_cap = 0;
};

struct MoeOptions {
  std::optional<float> limit{};   ///< As in `SiluMulOptions`.
  std::int64_t first_expert = 0;  ///< The id of the first local expert.
  GroupedOptions matmul{};
  /// For both products. Left out, a `Weight` permits its own type and `Experts` always take FP8.
  std::optional<InputFormat> input_format{};
  Gate gate{};
  /// `[E, N]` for each product, in bf16, fp16 or fp32, and in the order of its weight's rows.
  std::optional<ConstMatrix> gate_up_bias{};
  std::optional<ConstMatrix> down_bias{};
  /// In place of `first_expert`: one row of int32 or int64, with the local expert of each id. Any
  /// value that names none, such as -1, adds nothing.
  std::optional<ConstMatrix> expert_map{};
  bool weights_on_input = false;  ///< Routing weights multiply the tokens, and not the results.
  float scale = 1;                ///< Multiplies every result.
  /// If not, `out` has a row for each token and choice: its weighted result, or else zeros.
  bool combine = true;
};

/// The scratch memory that `moe` needs.
std::size_t moe_workspace_bytes(const ConstMatrix& x, const Routing& routing, const Weight& gate_up,
                                const Weight& down, const MoeOptions& options = {},
                                const Context& context = {});
std::size_t moe_workspace_bytes(const ConstQuantized& x, const Routing& routing,
                                const Weight& gate_up, const Weight& down,
                                const MoeOptions& options = {}, const Context& context = {});
std::size_t moe_workspace_bytes(const ConstMatrix& x, const Routing& routing,
                                const Experts& gate_up, const Experts& down,
                                const MoeOptions& options = {}, const Context& context = {});

/// `out[t] = scale * sum over choices of weight * down[id](gate(gate_up[id](x[t])))`, added in a
/// fixed order. `x` and `out` are `[tokens, H]`, `gate_up` is `[2 * I, H]` and `down` is `[H, I]`.
/// `out` is bf16, fp16 or fp32, and may be `x` itself. Quantised `x` needs the blocks that
/// `grouped_matmul` takes with `gate_up`. The contents and alignment of `workspace` do not matter.
void moe(const ConstMatrix& x, const Routing& routing, const Weight& gate_up, const Weight& down,
         const Matrix& out, std::span<std::byte> workspace, const MoeOptions& options = {},
         const Context& context = {});
void moe(const ConstQuantized& x, const Routing& routing, const Weight& gate_up, const Weight& down,
         const Matrix& out, std::span<std::byte> workspace, const MoeOptions& options = {},
         const Context& context = {});
void moe(const ConstMatrix& x, const Routing& routing, const Experts& gate_up, const Experts& down,
         const Matrix& out, std::span<std::byte> workspace, const MoeOptions& options = {},
         const Context& context = {});

}  // namespace octavo
