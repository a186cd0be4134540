"""The choice of a layer of experts."""

from typing import Any

from octavo._int4.weight import Int4Weight
from octavo._operands import AnyWeight
from octavo._quantize import QuantizedTensor
from octavo._weight import Weight
from octavo.nn._experts import Fp8Experts, QuantizedExperts
from octavo.nn._w4a8_experts import W4A8Experts


def experts_of(gate_up: AnyWeight, down: AnyWeight, **options: Any) -> QuantizedExperts:
    """The layer for these types of weight."""
    if isinstance(gate_up, Int4Weight):
        return W4A8Experts(gate_up, down, **options)
    if isinstance(gate_up, QuantizedTensor) and isinstance(down, QuantizedTensor):
        return Fp8Experts.from_quantized(gate_up, down, **options)
    gate_up, down = (
        Weight("fp8", x.codes, x.scales, x.block) if isinstance(x, QuantizedTensor) else x
        for x in (gate_up, down)
    )
    return QuantizedExperts(gate_up, down, **options)
