"""INT8 activations with a scale for each row."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from octavo import _native
from octavo._arguments import check_tensors, claim, wrong_type


@dataclass(frozen=True, eq=False)
class Int8Rows:
    """int8 codes of shape `[..., K]`, with a bf16, fp16 or fp32 scale for each row.

    A value is `code * scale`. `sums` has each row's sum before quantising, which only per-channel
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
        sums: Also gives each row's sum, in the scales' type.
        scale_dtype: fp32 (the default), fp16 or bf16.
        floor: The least magnitude that a row is scaled for.
    """
    check_tensors(x=x)
    return _rows(_native.quantize_int8(x, floor, sums, scale_dtype), sums)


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
    return _rows(_native.silu_mul_quantize_int8(gate_up, limit, floor, sums, scale_dtype), sums)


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
    options = (epsilon, floor, sums, scale_dtype)
    return _rows(_native.rms_norm_quantize_int8(x, weight, residual, *options), sums)


def _rows(outputs: tuple[Tensor, Tensor], sums: bool) -> Int8Rows:
    codes, floats = outputs
    return Int8Rows(codes, floats[..., :1], floats[..., 1:]) if sums else Int8Rows(codes, floats)


def unpack_rows(name: str, a: object) -> tuple[Tensor, Tensor, Tensor | None]:
    """As the operators take them."""
    if not isinstance(a, Int8Rows):
        raise wrong_type(name, "Int8Rows for 4-bit weights, as octavo.quantize_int8 returns", a)
    return a.codes, a.scales, a.sums
