"""Drop-in replacements for other libraries' kernels, with their names, arguments and results."""

from octavo.compat._fp8 import FP8QuantKernel, act_quant, act_quant_triton, w8a8_block_fp8_matmul

__all__ = ["FP8QuantKernel", "act_quant", "act_quant_triton", "w8a8_block_fp8_matmul"]
