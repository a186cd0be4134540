// A mixture-of-experts layer: unquantised activations by quantised experts.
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

struct MoeOptions {
  std::optional<float> limit{};   ///< As in `SiluMulOptions`.
  std::int64_t first_expert = 0;  ///< The id of the first local expert.
  GroupedOptions matmul{};
  /// For both products. Left out, a `Weight` permits its own type and `Experts` always take FP8.
  std::optional<InputFormat> input_format{};
};

/// The scratch memory that `moe` needs.
std::size_t moe_workspace_bytes(const ConstMatrix& x, const Routing& routing, const Weight& gate_up,
                                const Weight& down, const MoeOptions& options = {},
                                const Context& context = {});
std::size_t moe_workspace_bytes(const ConstMatrix& x, const Routing& routing,
                                const Experts& gate_up, const Experts& down,
                                const MoeOptions& options = {}, const Context& context = {});

/// `out[t] = sum over choices of weight * down[id](silu(gate[id](x[t])) * up[id](x[t]))`, added in
/// the order of the choices. `x` and `out` are `[tokens, H]`, `gate_up` is `[2 * I, H]` with the
/// gate first, and `down` is `[H, I]`. The contents and alignment of `workspace` do not matter.
void moe(const ConstMatrix& x, const Routing& routing, const Weight& gate_up, const Weight& down,
         const Matrix& out, std::span<std::byte> workspace, const MoeOptions& options = {},
         const Context& context = {});
void moe(const ConstMatrix& x, const Routing& routing, const Experts& gate_up, const Experts& down,
         const Matrix& out, std::span<std::byte> workspace, const MoeOptions& options = {},
         const Context& context = {});

}  // namespace octavo
