"""Cutting and joining FP8 tensors anywhere, with no change to any value."""

import math
from collections.abc import Sequence

import torch

from octavo._quantize import QuantizedTensor


def with_edges_at(x: QuantizedTensor, dim: int, multiple: int) -> QuantizedTensor:
    """Repeats the scales onto a grid that has an edge at every multiple, along axis -2 or -1."""
    old, new = x.block[dim], math.gcd(x.block[dim], multiple)
    if x.shape[dim] <= old:  # A lone block can have any size.
        new = multiple
    blocks = torch.arange(0, x.shape[dim], new, device=x.device) // old
    block = (new, x.block[1]) if dim == -2 else (x.block[0], new)
    return QuantizedTensor(x.codes, x.scales.index_select(dim, blocks), block)


def joined(parts: Sequence[QuantizedTensor], dim: int) -> QuantizedTensor:
    """Concatenates tensors of one shape and block along a negative axis."""
    if dim >= -2 and len(parts) > 1:
        parts = [with_edges_at(part, dim, part.shape[dim]) for part in parts]
    codes = torch.cat([part.codes for part in parts], dim)
    return QuantizedTensor(codes, torch.cat([part.scales for part in parts], dim), parts[0].block)


def pieces(x: QuantizedTensor, dim: int, count: int) -> list[QuantizedTensor]:
    """Cuts a negative axis into `count` equal pieces, which all have the same block."""
    if dim >= -2 and count > 1:
        x = with_edges_at(x, dim, x.shape[dim] // count)
    pairs = zip(x.codes.tensor_split(count, dim), x.scales.tensor_split(count, dim), strict=True)
    return [QuantizedTensor(codes, scales, x.block) for codes, scales in pairs]


def transposed(x: QuantizedTensor) -> QuantizedTensor:
    return QuantizedTensor(x.codes.mT, x.scales.mT, x.block[::-1])
