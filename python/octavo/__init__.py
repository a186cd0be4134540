"""Precompiled low-precision kernels for LLM inference."""

from octavo import compat
from octavo._matmul import explain_matmul, linear, matmul
from octavo._quantize import QuantizedTensor, dequantize, quantize

__version__ = "0.1.0"

__all__ = [
    "QuantizedTensor",
    "compat",
    "dequantize",
    "explain_matmul",
    "linear",
    "matmul",
    "quantize",
]
