"""Weights in any format before they are repacked, cut and joined with no change to any value."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from octavo._four_bit.records import repack
from octavo._four_bit.slicing import select_rows
from octavo._four_bit.stored import SYMMETRIC_ZERO, Stored, as_bits
from octavo._int4.slicing import int4_channels
from octavo._int4.weight import Int4Weight
from octavo._operands import AnyWeight
from octavo._quantize import QuantizedTensor, dequantize
from octavo._regrid import BlockScaled, regridded
from octavo._weight import FourBitWeight

Quantized = BlockScaled | Stored | Int4Weight
Matrix = Tensor | Quantized
"""`[N, K]`, or a stack `[E, N, K]`."""

_Join = Callable[[list[Tensor]], Tensor]


def format_of(x: Quantized) -> str:
    if isinstance(x, Int4Weight):
        return "qserve"
    return "fp8" if isinstance(x, QuantizedTensor) else x.format


def to_weight(x: Quantized) -> AnyWeight:
    return FourBitWeight.over(repack(x)) if isinstance(x, Stored) else x


def from_weight(x: AnyWeight) -> Quantized:
    return x.stored() if isinstance(x, FourBitWeight) else x


def values(x: Matrix, dtype: torch.dtype = torch.float32) -> Tensor:
    if isinstance(x, Tensor):
        return x.to(dtype)
    return x.values(dtype) if isinstance(x, Stored) else dequantize(x, dtype)


def transposed(x: Matrix) -> Matrix:
    """Packed codes have no transpose, so they give their values."""
    if isinstance(x, BlockScaled):
        return replace(x, codes=x.codes.mT, scales=x.scales.mT, block=x.block[::-1])
    return x.mT if isinstance(x, Tensor) else values(x).mT


def of_expert(stack: Matrix, expert: int) -> Matrix:
    if isinstance(stack, Tensor):
        return stack[expert]
    if isinstance(stack, BlockScaled):
        return replace(stack, codes=stack.codes[expert], scales=stack.scales[expert])
    assert isinstance(stack, Stored)
    global_scales, groups = stack.global_scales(), stack.g_idx
    return replace(
        stack,
        codes=stack.codes[expert],
        scales=stack.scales[expert],
        zeros=None if stack.zeros is None else stack.zeros[expert],
        global_scale=None if global_scales is None else global_scales[expert],
        g_idx=groups[expert] if groups is not None and groups.dim() > 1 else groups,
        shape=stack.shape[1:],
    )


def rows_of(x: Matrix, rows: Tensor) -> Matrix:
    """`rows` is on the CPU."""
    is_run = bool((rows.diff() == 1).all())
    if is_run and len(rows) == x.shape[0]:
        return x
    first, rows = int(rows[0]), rows.to(x.codes.device if isinstance(x, Stored) else x.device)
    if isinstance(x, Tensor):
        return x[rows]
    if isinstance(x, Stored):
        return select_rows(x, 0, rows)
    if isinstance(x, Int4Weight):
        return int4_channels(x, rows)
    height = x.block[0]
    if height < x.shape[0]:
        height = math.gcd(height, first) if is_run else 1
    codes = as_bits(x.codes)[rows].view(x.codes.dtype)
    scales = x.scales[rows[::height] // x.block[0]]
    return replace(x, codes=codes, scales=scales, block=(height, x.block[1]))


def joined(parts: Sequence[Matrix]) -> Matrix | None:
    """One above the other, or None if no one format holds them."""
    if len(parts) == 1:
        return parts[0]
    return _combined(parts, torch.cat, [part.shape[0] for part in parts[:-1]])


def stacked(parts: Sequence[Matrix]) -> Matrix | None:
    """None if no one format holds them."""
    return _combined(parts, torch.stack, [])


def common_block(parts: Sequence[BlockScaled], heights: Sequence[int] = ()) -> tuple[int, int]:
    """The coarsest grid that holds every part's scales, and has an edge at each height."""

    def side(axis: int, edges: Sequence[int]) -> int:
        inner = [part.block[axis] for part in parts if part.block[axis] < part.shape[axis]]
        return math.gcd(*inner, *edges) or max(part.block[axis] for part in parts)

    return side(-2, heights), side(-1, ())


def _combined(parts: Sequence[Matrix], join: _Join, heights: Sequence[int]) -> Matrix | None:
    if len(floats := [part for part in parts if isinstance(part, Tensor)]) == len(parts):
        return join(floats)
    if floats or len({format_of(part) for part in parts if not isinstance(part, Tensor)}) > 1:
        return None
    if four_bit := [part for part in parts if isinstance(part, Stored)]:
        return _combined_four_bit(four_bit, join)
    if eight_bit := [part for part in parts if isinstance(part, BlockScaled)]:
        block = common_block(eight_bit, heights)
        codes = _join_bits([part.codes for part in eight_bit], join)
        scales = join([regridded(part, block).scales for part in eight_bit])
        return replace(eight_bit[0], codes=codes, scales=scales, block=block)
    return None


def _combined_four_bit(parts: Sequence[Stored], join: _Join) -> Stored | None:
    first = parts[0]
    if len({(part.group_size, part.scales.shape[-1]) for part in parts}) > 1:
        return None
    g_idx = zeros = global_scale = None
    if any(part.g_idx is not None for part in parts):
        groups = [part.groups().int() for part in parts]
        if all(torch.equal(each, groups[0]) for each in groups):
            g_idx = groups[0]
        elif join is torch.stack:
            g_idx = join(groups)
        else:
            return None
    if any(part.zeros is not None for part in parts):
        zeros = join([_zeros_of(part) for part in parts])
    if global_scales := [each for part in parts if (each := part.global_scales()) is not None]:
        global_scale = join(global_scales)
    codes, scales = (
        _join_bits([getattr(part, name) for part in parts], join) for name in ("codes", "scales")
    )
    shape = torch.Size((*codes.shape[:-1], first.shape[-1]))
    return Stored(first.format, codes, scales, first.group_size, zeros, global_scale, g_idx, shape)


def _zeros_of(x: Stored) -> Tensor:
    return x.codes.new_full(x.scales.shape, SYMMETRIC_ZERO) if x.zeros is None else x.zeros


def _join_bits(parts: list[Tensor], join: _Join) -> Tensor:
    whole = join([as_bits(part) for part in parts])
    return whole.view(parts[0].dtype) if parts[0].element_size() == 1 else whole
