"""Cutting and joining block-scaled tensors anywhere, with no change to any value."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

import torch

from octavo._quantize import QuantizedTensor
from octavo._weight import Weight

BlockScaled = Weight | QuantizedTensor
_Scaled = TypeVar("_Scaled", bound=BlockScaled)


def with_edges_at(x: _Scaled, dim: int, multiple: int) -> _Scaled:
    """Repeats the scales onto a grid that has an edge at every multiple, along axis -2 or -1."""
    old, new = x.block[dim], math.gcd(x.block[dim], multiple)
    if x.shape[dim] <= old:  # A lone block can have any size.
        new = multiple
    return regridded(x, (new, x.block[1]) if dim == -2 else (x.block[0], new))


def regridded(x: _Scaled, block: tuple[int, int]) -> _Scaled:
    """Each new block takes the scale of its first value, so it must lie within an old one."""
    rows, cols = (
        torch.arange(0, x.shape[dim], block[dim], device=x.device) // x.block[dim]
        for dim in (-2, -1)
    )
    return replace(x, scales=x.scales[..., rows, :][..., cols], block=block)


def joined(parts: Sequence[_Scaled], dim: int) -> _Scaled:
    """Concatenates tensors of one format, shape and block along a negative axis."""
    if dim >= -2 and len(parts) > 1:
        parts = [with_edges_at(part, dim, part.shape[dim]) for part in parts]
    codes = torch.cat([part.codes for part in parts], dim)
    return replace(parts[0], codes=codes, scales=torch.cat([part.scales for part in parts], dim))


def pieces(x: _Scaled, dim: int, count: int) -> list[_Scaled]:
    """Cuts a negative axis into `count` equal pieces, which all have the same block."""
    if dim >= -2 and count > 1:
        x = with_edges_at(x, dim, x.shape[dim] // count)
    pairs = zip(x.codes.tensor_split(count, dim), x.scales.tensor_split(count, dim), strict=True)
    return [replace(x, codes=codes, scales=scales) for codes, scales in pairs]
