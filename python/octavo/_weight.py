"""Weights in any format, and the quantiser that makes them."""

from __future__ import annotations

from dataclasses import dataclass
from types import EllipsisType

import torch
from torch import Tensor

from octavo import _native
from octavo._arguments import (
    FLOATS,
    Block,
    check_choice,
    check_tensor,
    check_tensors,
    resolve_block,
)
from octavo._scales import scales_shape

# The type of each format's codes.
CODE_TYPES = {"fp8": torch.float8_e4m3fn, "int8": torch.int8}
SCALE_TYPES = (*FLOATS, torch.float8_e8m0fnu)  # fp32 holds them all exactly.
ROW_ALIGNMENT = 16  # The tuned GPU kernels need rows that start on multiples of these bytes.
FLOOR = 1e-10  # Far below any trained weight, yet a product of two scales stays a normal number.


@dataclass(frozen=True, eq=False)
class Weight:
    """A quantised `[N, K]` weight, or a stack `[E, N, K]` of them, ready to multiply.

    `quantize_weight` makes one from floats, and this class from what a checkpoint stores. A value
    is `code * scale`.

    Args:
        format: `"fp8"` or `"int8"`, with codes of that type.
        scales: One for each block, in bf16, fp16, fp32 or float8_e8m0fnu. They are kept in fp32.
        block: The values that share a scale: a width along K, or `(rows, cols)`. `None` stands for
            a whole axis, so the default is a scale for each channel.
        check: If not, all is kept as it is given, and is checked only when it is multiplied.
    """

    format: str
    codes: Tensor
    scales: Tensor
    block: tuple[int, int]

    def __init__(
        self, format: str, codes: Tensor, scales: Tensor, block: Block = None, *, check: bool = True
    ) -> None:
        if check:
            check_choice("format", format, tuple(CODE_TYPES))
            check_tensors(codes=codes, scales=scales)
            _check_axes("codes", codes)
            check_choice("codes", codes.dtype, (CODE_TYPES[format],))
        sizes = resolve_block(block, codes.shape)
        if check:
            check_tensor("scales", scales, scales_shape(codes.shape, sizes), SCALE_TYPES)
            codes, scales = _with_aligned_rows(codes), scales.float()
        object.__setattr__(self, "format", format)
        object.__setattr__(self, "codes", codes)
        object.__setattr__(self, "scales", scales)
        object.__setattr__(self, "block", sizes)

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape

    @property
    def device(self) -> torch.device:
        return self.codes.device

    def to(self, device: torch.device | str | int) -> Weight:
        """The same values on another device."""
        device = torch.device(device)  # Refuses a dtype, which would destroy the codes.
        return Weight(self.format, self.codes.to(device), self.scales.to(device), self.block)


def quantize_weight(
    weight: Tensor,
    format: str,
    *,
    group_size: Block | EllipsisType = ...,
    symmetric: bool | EllipsisType = ...,
) -> Weight:
    """Quantises a bf16, fp16 or fp32 weight of shape `[N, K]`, or a stack `[E, N, K]`.

    Args:
        format: `"fp8"` or `"int8"`.
        group_size: The values along K that share a scale, or a block's `(rows, cols)`. `None`
            stands for a whole axis. Both formats default to a scale for each channel.
        symmetric: Both formats are, and so have no zero points.
    """
    check_tensors(weight=weight)
    check_choice("format", format, tuple(CODE_TYPES))
    check_choice("weight", weight.dtype, FLOATS)
    _check_axes("weight", weight)
    if symmetric is not ... and symmetric is not True:
        raise ValueError(f"symmetric: expected True for {format}, got {symmetric!r}")
    block = resolve_block(None if group_size is ... else group_size, weight.shape, "group_size")
    codes, scales = _QUANTIZERS[format](weight.detach(), block)
    # A kernel reads the scales of neighbouring channels together.
    return Weight(format, codes, scales.mT.contiguous().mT, block)


def dequantize_blocks(weight: Weight, dtype: torch.dtype) -> Tensor:
    values = _as_rows(weight.codes.float(), weight.block) * weight.scales[..., None]
    return _from_rows(values, weight.block, weight.shape).to(dtype).contiguous()


def _quantize_fp8(weight: Tensor, block: tuple[int, int]) -> tuple[Tensor, Tensor]:
    codes, scales = _native.quantize(weight, *block, FLOOR, False, False)
    return codes, scales


def _quantize_int8(weight: Tensor, block: tuple[int, int]) -> tuple[Tensor, Tensor]:
    codes, scales = _native.quantize_int8(_as_rows(weight, block), FLOOR, None, None)
    return _from_rows(codes, block, weight.shape), scales.squeeze(-1)


_QUANTIZERS = {"fp8": _quantize_fp8, "int8": _quantize_int8}


def _within(block: tuple[int, int], shape: torch.Size) -> tuple[int, int]:
    return min(block[0], max(shape[-2], 1)), min(block[1], max(shape[-1], 1))


def _as_rows(x: Tensor, block: tuple[int, int]) -> Tensor:
    """Each block as a row, `[..., blocks down, blocks across, values]`, padded with zeros."""
    rows, cols = _within(block, x.shape)
    *stack, down, across = scales_shape(x.shape, (rows, cols))
    if (down * rows, across * cols) != x.shape[-2:]:
        x = torch.nn.functional.pad(x, (0, -x.shape[-1] % cols, 0, -x.shape[-2] % rows))
    return x.reshape(*stack, down, rows, across, cols).transpose(-3, -2).flatten(-2)


def _from_rows(x: Tensor, block: tuple[int, int], shape: torch.Size) -> Tensor:
    blocks: Tensor = x.unflatten(-1, _within(block, shape)).transpose(-3, -2)
    return blocks.flatten(-2).flatten(-3, -2)[..., : shape[-2], : shape[-1]]


def _check_axes(name: str, x: Tensor) -> None:
    if x.dim() not in (2, 3):
        raise ValueError(f"{name}: expected shape [N, K] or [E, N, K], got {list(x.shape)}")


def _with_aligned_rows(codes: Tensor) -> Tensor:
    """The codes, or on a GPU a copy with padded rows if only the slow kernel could read them."""
    if not codes.is_cuda or torch.compiler.is_compiling():
        return codes
    *row_strides, col_stride = codes.stride()
    if col_stride == 1 and not any(
        each % ROW_ALIGNMENT for each in (*row_strides, codes.data_ptr())
    ):
        return codes
    k = codes.shape[-1]
    return codes.new_empty((*codes.shape[:-1], k + -k % ROW_ALIGNMENT))[..., :k].copy_(codes)
