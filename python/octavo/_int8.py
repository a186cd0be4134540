"""INT8 activations with a scale for each row."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from octavo import _native
from octavo._arguments import FLOATS, check_choice, check_tensor, check_tensors, claim


@dataclass(frozen=True, eq=False)
class Int8Rows:
    """int8 codes of shape `[..., K]`, with a bf16, fp16 or fp32 scale for each row.

    A value is `code * scale`. `sums` has the sum of each row's values, which only per-channel
    weights need. Both have the shape `[..., 1]` or `[...]`.
    """

    codes: Tensor
    scales: Tensor
    sums: Tensor | None = None

    def __post_init__(self) -> None:
        check_tensors(codes=self.codes, scales=self.scales)
        if self.sums is not None:
            check_tensors(sums=self.sums)

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape

    @property
    def device(self) -> torch.device:
        return self.codes.device


def quantize_int8(
    x: Tensor, *, sums: bool = False, scale_dtype: torch.dtype | None = None, floor: float = 1e-4
) -> Int8Rows:
    """Quantises each row of a bf16, fp16 or fp32 tensor to INT8.

    Args:
        sums: Also gives each row's sum, in fp32.
        scale_dtype: fp32 (the default), fp16 or bf16.
        floor: The least magnitude that a row is scaled for.
    """
    check_tensors(x=x)
    totals = _new_sums(x, sums)
    codes, scales = _native.quantize_int8(x, floor, totals, scale_dtype)
    return Int8Rows(codes, scales, totals)


def silu_mul_quantize_int8(
    gate_up: Tensor,
    *,
    limit: float | None = None,
    sums: bool = False,
    scale_dtype: torch.dtype | None = None,
    floor: float = 1e-4,
) -> Int8Rows:
    """`quantize_int8` of the values that `silu_mul_quantize` computes."""
    check_tensors(gate_up=gate_up)
    totals = _new_sums(gate_up, sums)
    codes, scales = _native.silu_mul_quantize_int8(gate_up, limit, floor, totals, scale_dtype)
    return Int8Rows(codes, scales, totals)


def rms_norm_quantize_int8(
    x: Tensor,
    weight: Tensor,
    *,
    residual: Tensor | None = None,
    epsilon: float = 1e-6,
    sums: bool = False,
    scale_dtype: torch.dtype | None = None,
    floor: float = 1e-4,
) -> Int8Rows:
    """`quantize_int8` of the values that `rms_norm_quantize` computes."""
    check_tensors(x=x, weight=weight)
    if residual is not None:
        claim("residual", residual)
    totals = _new_sums(x, sums)
    options = (epsilon, floor, totals, scale_dtype)
    codes, scales = _native.rms_norm_quantize_int8(x, weight, residual, *options)
    return Int8Rows(codes, scales, totals)


def _new_sums(x: Tensor, wanted: bool) -> Tensor | None:
    """Always fp32: their term in a product nearly cancels another, which magnifies rounding."""
    return x.new_empty((*x.shape[:-1], 1), dtype=torch.float32) if wanted else None


def dequantize_rows(x: Int8Rows, dtype: torch.dtype) -> Tensor:
    check_choice("x.codes", x.codes.dtype, (torch.int8,))
    scales = x.scales[..., None] if x.scales.shape == x.shape[:-1] else x.scales
    check_tensor("x.scales", scales, [*x.shape[:-1], 1], FLOATS)
    return (x.codes * scales.float()).to(dtype)
