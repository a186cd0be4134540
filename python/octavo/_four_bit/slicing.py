"""Parts of a stored 4-bit weight, in which every value stays as it was."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from octavo._four_bit.order import LEAST_GROUP
from octavo._four_bit.stored import (
    FORMATS,
    Stored,
    as_bits,
    bands,
    join_nibbles,
    split_nibbles,
    take,
)


def select_rows(stored: Stored, axis: int, index: Tensor) -> Stored:
    """Some experts or some channels. The axis counts from the first."""
    parts: dict[str, Any] = {}
    for name, x in stored.tensors().items():
        axes = x.shape[:-1] if name == "g_idx" else x.shape
        if axis < len(axes) and axes[axis] > 1:  # Or else all share it.
            parts[name] = as_bits(x).index_select(axis, index).view(x.dtype)
    shape = list(stored.shape)
    shape[axis] = len(index)
    return replace(stored, **parts, shape=torch.Size(shape))


def select_columns(stored: Stored, columns: Tensor, run: int) -> Stored:
    """The columns come in runs of this length, each from a multiple of it."""
    codes = stored.codes.new_empty((*stored.shape[:-1], -(-len(columns) // 2)))
    for band in bands(stored.shape):
        codes[band] = join_nibbles(split_nibbles(stored.codes[band], stored.shape[-1])[:, columns])
    groups, size, g_idx = stored.groups()[..., columns], _narrowed(stored, run, len(columns)), None
    if size is None:
        size = stored.group_size
        kept, g_idx = groups.unique(return_inverse=True)
    else:
        kept = columns[::size] // stored.group_size
    return replace(
        stored, codes=codes, scales=take(stored.scales, kept), group_size=size,
        zeros=None if stored.zeros is None else take(stored.zeros, kept),
        g_idx=None if g_idx is None else g_idx.int(),
        shape=torch.Size((*stored.shape[:-1], len(columns))),
    )  # fmt: skip


def _narrowed(stored: Stored, run: int, cols: int) -> int | None:
    """A size of group that no run cuts, if one spares the inputs a gather."""
    if not stored.has_groups_in_order():
        return None
    size, fixed = stored.group_size, FORMATS[stored.format].group_size
    if cols == stored.shape[-1] or run % size == 0:
        return size
    if fixed:
        return None
    if size >= stored.shape[-1]:
        return cols
    size = math.gcd(size, run)
    return size if size % LEAST_GROUP == 0 or size == cols else None
