"""Drop-in replacements for other libraries' kernels, with their names, arguments and results."""

from octavo.compat._fp8 import FP8QuantKernel, act_quant, act_quant_triton, w8a8_block_fp8_matmul
from octavo.compat._grouped import es_fp8_blockwise_scaled_grouped_mm

__all__ = [
    "FP8QuantKernel",
    "act_quant",
    "act_quant_triton",
    "es_fp8_blockwise_scaled_grouped_mm",
    "w8a8_block_fp8_matmul",
]
