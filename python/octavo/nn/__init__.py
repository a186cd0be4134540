"""Layers that hold quantised weights. Their state dicts use the published tensor names."""

from octavo.nn._experts import Fp8Experts, QuantizedExperts
from octavo.nn._linear import Fp8Linear, QuantizedLinear, W4A8Linear
from octavo.nn._w4a8_experts import W4A8Experts

__all__ = [
    "Fp8Experts",
    "Fp8Linear",
    "QuantizedExperts",
    "QuantizedLinear",
    "W4A8Experts",
    "W4A8Linear",
]
