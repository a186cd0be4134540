"""Weights in any format, and the quantiser that makes them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from types import EllipsisType

import torch
from torch import Tensor

from octavo import _native
from octavo._arguments import (
    FLOATS,
    Block,
    check_choice,
    check_matrices,
    check_tensor,
    check_tensors,
    resolve_block,
)
from octavo._four_bit import rounding
from octavo._four_bit.checks import checked, group_size_of
from octavo._four_bit.records import Repacked, repack, unpack
from octavo._four_bit.stored import FORMATS as FOUR_BIT_FORMATS
from octavo._four_bit.stored import Stored
from octavo._scales import scales_shape

# The type of each 8-bit format's codes.
CODE_TYPES = {"fp8": torch.float8_e4m3fn, "int8": torch.int8}
FORMATS = (*CODE_TYPES, *FOUR_BIT_FORMATS)
SCALE_TYPES = (*FLOATS, torch.float8_e8m0fnu)  # fp32 holds them all exactly.
ROW_ALIGNMENT = 16  # The tuned GPU kernels need rows that start on multiples of these bytes.
FLOOR = 1e-10  # Far below any trained weight, yet a product of two scales stays a normal number.
INT4_GROUP_SIZE = 32


@dataclass(frozen=True, eq=False)
class Weight:
    """A quantised `[N, K]` weight, or a stack `[E, N, K]` of them, ready to multiply.

    `quantize_weight` makes one from floats, and this class from what a checkpoint stores. A value
    is `(code - zero) * scale * global_scale`. 8-bit weights share the memory that they are given.
    4-bit ones keep only a repacked copy, from which their attributes are unpacked when read.

    Args:
        format: `"fp8"`, `"int8"`, `"int4"`, `"mxfp4"` or `"nvfp4"`.
        codes: Of the 8-bit format's type. 4-bit codes are uint8 or int8 `[N, ceil(K / 2)]`, with
            even columns in the low nibbles. INT4's run from 0 to 15.
        scales: One for each block, in bf16, fp16 or fp32. 8-bit weights also take float8_e8m0fnu,
            and keep fp32. MXFP4's are float8_e8m0fnu and NVFP4's float8_e4m3fn, or their bytes.
        block: The values that share a scale: a width along K, or for 8-bit weights `(rows, cols)`.
            `None` stands for a whole axis, or for the one width that MXFP4 or NVFP4 has.
        zeros: INT4's, in uint8 and shaped like `scales`. Without them each is 8.
        global_scale: NVFP4's: one in all, one for each matrix, or one for each channel.
        g_idx: Each column's group, for 4-bit weights: `[K]` or `[E, K]`, in int32 or int64.
        shape: The weight's own, for 4-bit weights with an odd K.
        check: If not, an 8-bit weight is kept as it is given, and is checked when it is multiplied.
    """

    format: str
    codes: Tensor
    scales: Tensor
    block: tuple[int, int]

    def __new__(cls, format: object = None, *_rest: object, **_options: object) -> Weight:
        is_four_bit = isinstance(format, str) and format in FOUR_BIT_FORMATS
        return object.__new__(FourBitWeight if is_four_bit else cls)

    def __init__(
        self,
        format: str,
        codes: Tensor,
        scales: Tensor,
        block: Block = None,
        zeros: Tensor | None = None,
        global_scale: Tensor | float | None = None,
        g_idx: Tensor | None = None,
        shape: Sequence[int] | None = None,
        *,
        check: bool = True,
    ) -> None:
        if isinstance(self, FourBitWeight):
            stored = checked(format, codes, scales, block, zeros, global_scale, g_idx, shape)
            self._hold(repack(stored))
            return
        if check:
            check_choice("format", format, FORMATS)
            check_tensors(codes=codes, scales=scales)
            check_matrices("codes", codes)
            check_choice("codes", codes.dtype, (CODE_TYPES[format],))
            _check_none(format, zeros=zeros, global_scale=global_scale, g_idx=g_idx, shape=shape)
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

    @property
    def zeros(self) -> Tensor | None:
        return None

    @property
    def global_scale(self) -> Tensor | None:
        return None

    @property
    def g_idx(self) -> Tensor | None:
        return None

    def to(self, device: torch.device | str | int) -> Weight:
        """The same values on another device."""
        device = torch.device(device)  # Refuses a dtype, which would destroy the codes.
        return Weight(self.format, self.codes.to(device), self.scales.to(device), self.block)


class FourBitWeight(Weight):
    """What `Weight` gives for INT4, MXFP4 and NVFP4."""

    repacked: Repacked

    @staticmethod
    def over(repacked: Repacked) -> FourBitWeight:
        weight = object.__new__(FourBitWeight)
        weight._hold(repacked)
        return weight

    @property
    def codes(self) -> Tensor:
        return self.stored().codes

    @property
    def scales(self) -> Tensor:
        return self.stored().scales

    @property
    def zeros(self) -> Tensor | None:
        return self.stored().zeros if self.repacked.layout.has_zeros else None

    @property
    def global_scale(self) -> Tensor | None:
        return None if self.repacked.global_scale is None else self.repacked.global_scale.clone()

    @property
    def g_idx(self) -> Tensor | None:
        return None if self.repacked.g_idx is None else self.repacked.g_idx.clone()

    @property
    def shape(self) -> torch.Size:
        return self.repacked.layout.shape

    @property
    def device(self) -> torch.device:
        return self.repacked.records.device

    def to(self, device: torch.device | str | int) -> FourBitWeight:
        return FourBitWeight.over(self.repacked.to(torch.device(device)))

    def stored(self) -> Stored:
        return unpack(self.repacked)

    def __reduce__(self) -> tuple[type[Weight], tuple[object, ...]]:
        stored = self.stored()
        if stored.scales.element_size() == 1:  # `pickle` cannot load a float8 tensor.
            stored = replace(stored, scales=stored.scales.view(torch.uint8))
        return Weight, tuple(vars(stored).values())

    def __repr__(self) -> str:
        return f"Weight(format={self.format!r}, shape={list(self.shape)}, block={self.block})"

    def _hold(self, repacked: Repacked) -> None:
        object.__setattr__(self, "format", repacked.layout.format)
        object.__setattr__(self, "block", (1, repacked.layout.group_size))
        object.__setattr__(self, "repacked", repacked)


def quantize_weight(
    weight: Tensor,
    format: str,
    *,
    group_size: Block | EllipsisType = ...,
    symmetric: bool | EllipsisType = ...,
) -> Weight:
    """Quantises a bf16, fp16 or fp32 weight of shape `[N, K]`, or a stack `[E, N, K]`.

    Args:
        format: `"fp8"`, `"int8"`, `"int4"`, `"mxfp4"` or `"nvfp4"`.
        group_size: As `block` in `Weight`. By default 8-bit weights have a scale for each channel,
            and INT4 has one for every 32 values.
        symmetric: Whether to do without zeros. Only INT4 can have them, and by default it does.
    """
    check_tensors(weight=weight)
    check_choice("format", format, FORMATS)
    check_choice("weight", weight.dtype, FLOATS)
    check_matrices("weight", weight)
    may_have_zeros = format in FOUR_BIT_FORMATS and FOUR_BIT_FORMATS[format].is_integer
    if symmetric is ...:
        symmetric = not may_have_zeros
    if symmetric is not True and not (symmetric is False and may_have_zeros):
        expected = "True or False" if may_have_zeros else "True"
        raise ValueError(f"symmetric: expected {expected} for {format}, got {symmetric!r}")
    if group_size is ...:
        group_size = INT4_GROUP_SIZE if may_have_zeros else None
    if format in FOUR_BIT_FORMATS:
        size = group_size_of(format, group_size, weight.shape, "group_size")
        stored = rounding.quantize(weight.detach(), format, size, symmetric)
        return FourBitWeight.over(repack(stored))
    block = resolve_block(group_size, weight.shape, "group_size")
    codes, scales = _QUANTIZERS[format](weight.detach(), block)
    # A kernel reads the scales of neighbouring channels together.
    return Weight(format, codes, scales.mT.contiguous().mT, block)


def dequantize_blocks(weight: Weight, dtype: torch.dtype) -> Tensor:
    if isinstance(weight, FourBitWeight):
        return weight.stored().values(dtype)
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


def _check_none(format: str, **arguments: object) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise ValueError(f"{name}: expected None for {format}, got {type(value).__name__}")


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
