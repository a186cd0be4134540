"""The public function, and its choice of operator."""

import torch
from torch import Tensor

from octavo import _native
from octavo._arguments import FLOATS, check_devices, check_tensor, claim
from octavo._gather import is_reordered
from octavo._int4.weight import Int4Weight
from octavo._moe.call import Call, moe_arguments
from octavo._moe.gate import SWIGLU, Gate
from octavo._moe.steps import moe_in_steps
from octavo._operands import AnyWeight, InputFormat
from octavo._quantize import QuantizedTensor, dequantize
from octavo._weight import Weight


def moe(
    x: Tensor | QuantizedTensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    gate_up: AnyWeight,
    down: AnyWeight,
    *,
    gate: Gate = SWIGLU,
    limit: float | None = None,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    first_expert: int = 0,
    expert_map: Tensor | None = None,
    weights_on_input: bool = False,
    scale: float = 1.0,
    combine: bool = True,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    input_format: InputFormat | None = None,
    batch_invariant: bool = False,
    max_sms: int | None = None,
) -> Tensor:
    """A mixture-of-experts layer. The result has the shape of `x`, and by default its type.

    Args:
        x: `[..., H]`, in bf16, fp16 or fp32, or quantised. The result is then bf16 by default.
        expert_ids: `[..., choices]`, in int32 or int64. An id of no local expert adds nothing.
        expert_weights: What each choice's result is multiplied by.
        gate_up: `[E, 2 * I, H]`, with its rows in the gate's layout.
        down: `[E, H, I]`.
        gate: What lies between the two products.
        limit: Clamps the gate from above, and up on both sides.
        gate_up_bias, down_bias: `[E, N]`, added to each product before it is weighted.
        first_expert: The id of the first local expert.
        expert_map: In place of `first_expert`, each id's local expert, or -1.
        weights_on_input: Whether `expert_weights` multiply the tokens, and not the results.
        scale: Multiplies every result.
        combine: If not, the result is `[..., choices, H]`, weighted but not summed.
        out: It may be `x` itself.
        input_format: As in `linear`, for both products. Left out, it follows the class of
            `gate_up`. INT8 experts, unlike QServe's, always multiply unquantised inputs.

    The other arguments are those of `matmul`.
    """
    in_steps = is_reordered(gate_up) or is_reordered(down)
    if isinstance(x, QuantizedTensor) and (in_steps or not _multiplies(gate_up, x)):
        x = dequantize(x, torch.bfloat16)
        if input_format in (None, "fp8") and not isinstance(gate_up, Int4Weight):
            input_format = "none"  # FP8 in other blocks would round the tokens as much again.
    call = Call(
        x, expert_ids, expert_weights, gate_up, down, gate, limit, gate_up_bias, down_bias,
        first_expert, expert_map, weights_on_input, scale, combine, input_format, batch_invariant,
        max_sms,
    )  # fmt: skip
    if out is None:
        if in_steps:
            return moe_in_steps(call, None, out_dtype)
        result: Tensor = _native.moe(*moe_arguments(call), out_dtype)
        return result
    claim("out", out, out_dtype)
    if in_steps:
        result = moe_in_steps(call, None, torch.float32)
        check_tensor("out", out, list(result.shape), FLOATS)
        check_devices(x=x, out=out)
        out.copy_(result)
    elif out is x:
        _native.moe_in_place(*moe_arguments(call), None)
    else:
        _native.moe_out(*moe_arguments(call), out)
    return out


def _multiplies(weight: object, x: QuantizedTensor) -> bool:
    """Whether these weights take the codes as they are."""
    cols = x.shape[-1]
    if not isinstance(weight, Weight | QuantizedTensor):
        return False
    if isinstance(weight, Weight) and weight.format != "fp8":
        return False
    return x.block[0] == 1 and min(x.block[1], cols) == min(weight.block[1], cols)
