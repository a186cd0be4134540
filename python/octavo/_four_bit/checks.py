"""From the arguments of `Weight` to a stored form that can be trusted."""

from collections.abc import Sequence

import torch
from torch import Tensor

from octavo._arguments import (
    FLOATS,
    INDICES,
    Block,
    check_choice,
    check_devices,
    check_matrices,
    check_tensor,
    check_tensors,
    resolve_block,
)
from octavo._four_bit.stored import BYTES, FORMATS, Stored, is_placeholder

# The last byte of each type of 8-bit scale that is neither NaN nor negative.
LAST_SCALE = {torch.uint8: 0xFE, torch.float8_e4m3fn: 0x7E}


def checked(
    format: str,
    codes: Tensor,
    scales: Tensor,
    block: Block,
    zeros: Tensor | None,
    global_scale: Tensor | float | None,
    g_idx: Tensor | None,
    shape: Sequence[int] | None,
) -> Stored:
    """It waits for the device if there are zeros, 8-bit scales or a `g_idx`."""
    check_tensors(codes=codes, scales=scales)
    check_matrices("codes", codes)
    check_choice("codes", codes.dtype, BYTES)
    whole = _shape_of(codes, shape)
    if isinstance(global_scale, (int, float)):
        global_scale = codes.new_full((), global_scale, dtype=torch.float32)
    optional = {"zeros": zeros, "global_scale": global_scale, "g_idx": g_idx}
    given = {name: x for name, x in optional.items() if x is not None}
    check_tensors(**given)
    check_devices(codes=codes, scales=scales, **given)

    group_size = group_size_of(format, block, whole, "block")
    groups = -(-whole[-1] // group_size)
    if g_idx is not None and scales.dim() > 0 and groups > 0:
        groups = scales.shape[-1]  # Uneven groups can be any number.
        _check_g_idx(g_idx, whole, group_size, groups)
    check_tensor("scales", scales, [*whole[:-1], groups], FORMATS[format].scale_types)
    if scales.element_size() == 1:
        scales = scales.view(FORMATS[format].scale_types[0])
        last = LAST_SCALE[scales.dtype]
        expected = f"bytes up to {last}, which are neither NaN nor negative"
        _check_range("scales", scales.view(torch.uint8), last, expected)
    if zeros is not None:
        if not FORMATS[format].is_integer:
            raise ValueError(f"zeros: expected None for {format}, got a tensor")
        check_tensor("zeros", zeros, list(scales.shape), BYTES)
        _check_range("zeros", zeros, 15, "values from 0 to 15")
        zeros = zeros.view(torch.uint8)
    global_scale = _checked_global_scale(global_scale, format, whole)
    codes = codes.view(torch.uint8)
    return Stored(format, codes, scales.detach(), group_size, zeros, global_scale, g_idx, whole)


def group_size_of(format: str, block: Block, shape: torch.Size, name: str) -> int:
    fixed = FORMATS[format].group_size
    rows, cols = resolve_block(fixed if block is None else block, shape, name)
    if rows != 1:
        raise ValueError(f"{name}: expected groups within one channel for {format}, got {block!r}")
    if fixed not in (None, cols):
        raise ValueError(f"{name}: expected {fixed} for {format}, got {block!r}")
    return cols


def _shape_of(codes: Tensor, shape: Sequence[int] | None) -> torch.Size:
    *rows, width = codes.shape
    even, odd = (*rows, 2 * width), (*rows, max(2 * width - 1, 0))
    if shape is not None and (not isinstance(shape, Sequence) or tuple(shape) not in (even, odd)):
        raise ValueError(f"shape: expected {even} or {odd} to match codes, got {shape!r}")
    return torch.Size(even if shape is None else shape)


def _check_g_idx(g_idx: Tensor, shape: torch.Size, group_size: int, groups: int) -> None:
    cols = shape[-1]
    expected = [*shape[:-2], cols] if g_idx.dim() > 1 else [cols]
    check_tensor("g_idx", g_idx, expected, INDICES)
    if not is_placeholder(g_idx, cols, group_size, groups):
        _check_range("g_idx", g_idx, groups - 1, f"one of the {groups} groups of scales")


def _checked_global_scale(scale: Tensor | None, format: str, shape: torch.Size) -> Tensor | None:
    if (scale is not None) != FORMATS[format].has_global_scale:
        expected, got = ("one", "None") if scale is None else ("None", "one")
        raise ValueError(f"global_scale: expected {expected} for {format}, got {got}")
    if scale is None:
        return None
    check_choice("global_scale", scale.dtype, FLOATS)
    pairs = zip(scale.shape, (*shape[:-1], 1), strict=False)
    if scale.dim() > len(shape) or any(size not in (1, most) for size, most in pairs):
        raise ValueError(
            "global_scale: expected one in all, for each matrix or for each channel of "
            f"{list(shape)}, got shape {list(scale.shape)}"
        )
    return scale.detach().float()


def _check_range(name: str, x: Tensor, most: int, expected: str) -> None:
    if x.is_meta or not (outside := (x < 0) | (x > most)).any():
        return
    place = outside.nonzero()[0].tolist()
    raise ValueError(f"{name}: expected {expected}, got {int(x[tuple(place)])} at {place}")
