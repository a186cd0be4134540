"""The layer's arguments, and the form in which the operators take them."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from octavo._arguments import check_tensors, wrong_type
from octavo._moe.gate import SWIGLU, Gate, gate_arguments
from octavo._operands import AnyWeight, InputFormat, input_format_argument, weight_arguments
from octavo._quantize import QuantizedTensor

Activation = Callable[[Tensor], Tensor]


class Call(NamedTuple):
    """All that `moe` takes, but for its output."""

    x: Tensor | QuantizedTensor
    expert_ids: Tensor
    expert_weights: Tensor
    gate_up: AnyWeight
    down: AnyWeight
    gate: Gate = SWIGLU
    limit: float | None = None
    gate_up_bias: Tensor | None = None
    down_bias: Tensor | None = None
    first_expert: int = 0
    expert_map: Tensor | None = None
    weights_on_input: bool = False
    scale: float = 1.0
    combine: bool = True
    input_format: InputFormat | None = None
    batch_invariant: bool = False
    max_sms: int | None = None


def moe_arguments(call: Call) -> tuple[object, ...]:
    x = call.x
    if not isinstance(x, (Tensor, QuantizedTensor)):
        raise wrong_type("x", "a tensor or a QuantizedTensor", x)
    check_tensors(expert_ids=call.expert_ids, expert_weights=call.expert_weights)
    optional = call.gate_up_bias, call.down_bias, call.expert_map
    for name, each in zip(("gate_up_bias", "down_bias", "expert_map"), optional, strict=True):
        if each is not None and not isinstance(each, Tensor):
            raise wrong_type(name, "a tensor or None", each)
    return (
        *((x, None, 1) if isinstance(x, Tensor) else (x.codes, x.scales, x.block[1])),
        call.expert_ids, call.expert_weights,
        *weight_arguments("gate_up", call.gate_up), *weight_arguments("down", call.down), *optional,
        input_format_argument(call.input_format, call.gate_up), *gate_arguments(call.gate),
        call.limit, call.first_expert, call.weights_on_input, call.scale, call.combine,
        call.batch_invariant, call.max_sms or 0,
    )  # fmt: skip
