"""Precompiled low-precision kernels for LLM inference."""

from octavo import compat, indexer, nn, parallel
from octavo._fused import rms_norm_quantize, silu_mul_quantize
from octavo._grouped import explain_grouped_matmul, grouped_matmul
from octavo._int4.packing import pack_int4, unpack_int4
from octavo._int4.rounding import quantize_int4
from octavo._int4.weight import Int4Weight
from octavo._int8 import Int8Rows, quantize_int8, rms_norm_quantize_int8, silu_mul_quantize_int8
from octavo._matmul import explain_matmul, linear, matmul
from octavo._models.convert import convert
from octavo._models.load import from_pretrained
from octavo._moe.gate import Gate
from octavo._moe.layer import moe
from octavo._quantize import QuantizedTensor, dequantize, quantize
from octavo._weight import Weight, quantize_weight

__version__ = "0.1.0"

__all__ = [
    "Gate",
    "Int4Weight",
    "Int8Rows",
    "QuantizedTensor",
    "Weight",
    "compat",
    "convert",
    "dequantize",
    "explain_grouped_matmul",
    "explain_matmul",
    "from_pretrained",
    "grouped_matmul",
    "indexer",
    "linear",
    "matmul",
    "moe",
    "nn",
    "pack_int4",
    "parallel",
    "quantize",
    "quantize_int4",
    "quantize_int8",
    "quantize_weight",
    "rms_norm_quantize",
    "rms_norm_quantize_int8",
    "silu_mul_quantize",
    "silu_mul_quantize_int8",
    "unpack_int4",
]
