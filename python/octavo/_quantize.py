"""Block-scaled FP8 tensors."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from octavo import _native
from octavo._arguments import (
    FLOATS,
    Block,
    ScaleFormat,
    ScaleLayout,
    check_choice,
    resolve_block,
    scale_flags,
    wrong_type,
)
from octavo._int4.weight import Int4Weight, dequantize_weight
from octavo._int8 import Int8Rows, dequantize_rows
from octavo._weight import Weight, dequantize_blocks


@dataclass(frozen=True, eq=False)
class QuantizedTensor:
    """FP8 codes with one fp32 scale for each block of the last two axes.

    A value is `code * scale`. Blocks at the edges may be short, and both tensors may have any
    strides. `block` is `(rows, cols)`.
    """

    codes: Tensor
    scales: Tensor
    block: tuple[int, int]

    def __init__(self, codes: Tensor, scales: Tensor, block: Block) -> None:
        if not isinstance(codes, Tensor):
            raise wrong_type("codes", "a tensor", codes)
        if not isinstance(scales, Tensor):
            raise wrong_type("scales", "a tensor", scales)
        object.__setattr__(self, "codes", codes)
        object.__setattr__(self, "scales", scales)
        object.__setattr__(self, "block", resolve_block(block, codes.shape))

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape

    @property
    def device(self) -> torch.device:
        return self.codes.device

    def to(self, device: torch.device | str | int) -> QuantizedTensor:
        """The same values on another device."""
        device = torch.device(device)  # Refuses a dtype, which would destroy the codes.
        return QuantizedTensor(self.codes.to(device), self.scales.to(device), self.block)


def quantize(
    x: Tensor,
    block: Block = 128,
    *,
    scale_format: ScaleFormat = "fp32",
    scale_layout: ScaleLayout = "row_major",
    floor: float = 1e-4,
) -> QuantizedTensor:
    """Quantises a bf16, fp16 or fp32 tensor to FP8.

    Args:
        block: The values that share a scale: a width along the last axis, or `(rows, cols)`.
            `None` stands for a whole axis.
        scale_format: `"ue8m0"` rounds scales up to powers of two. They are stored as fp32.
        scale_layout: `"column_major"` puts a column's scales together, padded to a multiple of 4.
        floor: The least magnitude that a block is scaled for.
    """
    if not isinstance(x, Tensor):
        raise wrong_type("x", "a tensor", x)
    flags = scale_flags(scale_format, scale_layout)
    codes, scales = _native.quantize(x, *resolve_block(block, x.shape), floor, *flags)
    return QuantizedTensor(codes, scales, block)


def dequantize(
    x: QuantizedTensor | Int8Rows | Int4Weight | Weight, dtype: torch.dtype = torch.float32
) -> Tensor:
    """The values in fp32, rounded to `dtype`: bf16, fp16 or fp32."""
    if isinstance(x, (Int8Rows, Int4Weight, Weight)):
        check_choice("dtype", dtype, FLOATS)
        if isinstance(x, Int4Weight):
            return dequantize_weight(x, dtype)
        if isinstance(x, Weight):
            return dequantize_blocks(x, dtype)
        return dequantize_rows(x, dtype)
    values: Tensor = _native.dequantize(*unpack("x", x), dtype)
    return values


def unpack(name: str, x: object) -> tuple[Tensor, Tensor, int, int]:
    """A quantised tensor as the operators take it."""
    if not isinstance(x, QuantizedTensor):
        raise wrong_type(name, "a QuantizedTensor, as octavo.quantize returns", x)
    return x.codes, x.scales, *x.block
