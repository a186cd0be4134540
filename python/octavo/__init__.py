"""Precompiled low-precision kernels for LLM inference."""

from octavo import compat
from octavo._fused import rms_norm_quantize, silu_mul_quantize
from octavo._grouped import explain_grouped_matmul, grouped_matmul, moe
from octavo._matmul import explain_matmul, linear, matmul
from octavo._quantize import QuantizedTensor, dequantize, quantize

__version__ = "0.1.0"

__all__ = [
    "QuantizedTensor",
    "compat",
    "dequantize",
    "explain_grouped_matmul",
    "explain_matmul",
    "grouped_matmul",
    "linear",
    "matmul",
    "moe",
    "quantize",
    "rms_norm_quantize",
    "silu_mul_quantize",
]
