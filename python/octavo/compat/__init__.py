"""Drop-in replacements for other libraries' kernels, with their names, arguments and results."""

from octavo.compat import deep_gemm
from octavo.compat._fp8 import FP8QuantKernel, act_quant, act_quant_triton, w8a8_block_fp8_matmul
from octavo.compat._grouped import es_fp8_blockwise_scaled_grouped_mm
from octavo.compat._w4a8 import qserve_w4a8_per_group_gemm

__all__ = [
    "FP8QuantKernel",
    "act_quant",
    "act_quant_triton",
    "deep_gemm",
    "es_fp8_blockwise_scaled_grouped_mm",
    "qserve_w4a8_per_group_gemm",
    "w8a8_block_fp8_matmul",
]
