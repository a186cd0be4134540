"""Layers that hold quantised weights. Their state dicts use the published tensor names."""

from octavo.nn._experts import Fp8Experts, QuantizedExperts
from octavo.nn._linear import Fp8Linear, QuantizedLinear, W4A8Linear

__all__ = ["Fp8Experts", "Fp8Linear", "QuantizedExperts", "QuantizedLinear", "W4A8Linear"]
