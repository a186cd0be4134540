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
    blocks = torch.arange(0, x.shape[dim], new, device=x.device) // old
    block = (new, x.block[1]) if dim == -2 else (x.block[0], new)
    return replace(x, scales=x.scales.index_select(dim, blocks), block=block)


def joined(parts: Sequence[_Scaled], dim: int) -> _Scaled:
    """Concatenates tensors of one format, shape and block along a negative axis."""
    if dim >= -2 and len(parts) > 1:
        parts = [with_edges_at(part, dim, part.shape[dim]) for part in parts]
    codes = torch.cat([part.codes for part in parts], dim)
    return replace(parts[0], codes=codes, scales=torch.cat([part.scales for part in parts], dim))


def stacked(parts: Sequence[_Scaled], count: int) -> _Scaled:
    """A stack of `count` matrices, each made of the rows of an equal run of `parts`."""
    tall = joined(parts, -2)
    codes, scales = (each.unflatten(0, (count, -1)) for each in (tall.codes, tall.scales))
    return replace(tall, codes=codes, scales=scales)


def pieces(x: _Scaled, dim: int, count: int) -> list[_Scaled]:
    """Cuts a negative axis into `count` equal pieces, which all have the same block."""
    if dim >= -2 and count > 1:
        x = with_edges_at(x, dim, x.shape[dim] // count)
    pairs = zip(x.codes.tensor_split(count, dim), x.scales.tensor_split(count, dim), strict=True)
    return [replace(x, codes=codes, scales=scales) for codes, scales in pairs]


def transposed(x: _Scaled) -> _Scaled:
    return replace(x, codes=x.codes.mT, scales=x.scales.mT, block=x.block[::-1])
