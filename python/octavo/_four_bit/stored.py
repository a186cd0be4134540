"""4-bit weights as checkpoints store them, and the values that they stand for."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product

import torch
from torch import Tensor
from torch.nn.functional import pad

from octavo._arguments import FLOATS
from octavo._scales import as_floats

BYTES = (torch.uint8, torch.int8)
SYMMETRIC_ZERO = 8
BAND_VALUES = 1 << 24  # Weights are widened this many at a time, which bounds the extra memory.


@dataclass(frozen=True)
class Format:
    scale_types: tuple[torch.dtype, ...]  # Those of 8 bits are all kept as the first.
    group_size: int | None = None  # If the format has only one.
    is_integer: bool = False  # Integer codes have zeros, and the others are E2M1.
    has_global_scale: bool = False


FORMATS = {
    "int4": Format(FLOATS, is_integer=True),
    "mxfp4": Format((torch.uint8, torch.float8_e8m0fnu), 32),
    "nvfp4": Format((torch.float8_e4m3fn, torch.uint8), 16, has_global_scale=True),
}


@dataclass(frozen=True, eq=False)
class Stored:
    """The arguments of `Weight`, in its order. Codes and zeros are uint8."""

    format: str
    codes: Tensor
    scales: Tensor
    group_size: int
    zeros: Tensor | None
    global_scale: Tensor | None
    g_idx: Tensor | None
    shape: torch.Size

    def tensors(self) -> dict[str, Tensor]:
        return {name: x for name, x in vars(self).items() if isinstance(x, Tensor)}

    def global_scales(self) -> Tensor | None:
        """One for each channel, as a column."""
        if self.global_scale is None:
            return None
        new_axes = (None,) * (len(self.shape) - self.global_scale.dim())
        return self.global_scale[(..., *new_axes)].expand(*self.shape[:-1], 1)

    def groups(self) -> Tensor:
        """Each column's group: `[K]`, or `[E, K]` where each expert has its own."""
        cols, count = self.shape[-1], self.scales.shape[-1]
        if self.g_idx is None or is_placeholder(self.g_idx, cols, self.group_size, count):
            return self._groups_in_order()
        return self.g_idx.long()

    def has_groups_in_order(self) -> bool:
        if self.scales.shape[-1] != -(-self.shape[-1] // self.group_size):
            return False
        if self.g_idx is None or self.g_idx.is_meta:
            return True
        return bool((self.groups() == self._groups_in_order()).all())

    def values(self, dtype: torch.dtype) -> Tensor:
        out = self.codes.new_empty(self.shape, dtype=dtype)
        groups, global_scales = self.groups(), self.global_scales()
        scales = as_floats(self.scales)
        for band in bands(self.shape):
            own = of_band(groups, band)
            codes = split_nibbles(self.codes[band], self.shape[-1])
            if not FORMATS[self.format].is_integer:
                values = _e2m1_values(codes)
            elif self.zeros is None:
                values = codes.float() - SYMMETRIC_ZERO
            else:
                values = codes.float() - take(self.zeros[band], own)
            values *= take(scales[band].float(), own)
            out[band] = values if global_scales is None else values * global_scales[band]
        return out

    def _groups_in_order(self) -> Tensor:
        return torch.arange(self.shape[-1], device=self.codes.device) // self.group_size


def is_placeholder(g_idx: Tensor, cols: int, group_size: int, count: int) -> bool:
    """Some writers fill it with -1 or with 0 where the `count` groups lie in order."""
    if count != -(-cols // group_size):
        return False
    return g_idx.is_meta or bool((g_idx == -1).all() | (g_idx == 0).all())


def matrices(shape: Sequence[int]) -> Iterator[tuple[int, ...]]:
    """An index for each matrix of a stack, or the empty index for a lone matrix."""
    return product(*map(range, shape[:-2]))


def bands(shape: Sequence[int]) -> Iterator[tuple[int | slice, ...]]:
    """Indices of runs of rows, which between them cover a matrix or a stack."""
    height = max(BAND_VALUES // max(shape[-1], 1), 1)
    for matrix, first in product(matrices(shape), range(0, shape[-2], height)):
        yield *matrix, slice(first, first + height)


def of_band(columns: Tensor, band: tuple[int | slice, ...]) -> Tensor:
    """From `[K]`, or from `[E, K]` where each expert has its own."""
    return columns[band[: columns.dim() - 1]]


def in_groups(x: Tensor, size: int) -> Tensor:
    """The last axis as two, padded with zeros."""
    if spare := -x.shape[-1] % size:
        x = pad(x, (0, spare))
    return x.reshape(*x.shape[:-1], x.shape[-1] // size, size)


def split_nibbles(codes: Tensor, cols: int) -> Tensor:
    return torch.stack([codes & 0xF, codes >> 4], -1).flatten(-2)[..., :cols]


def join_nibbles(codes: Tensor) -> Tensor:
    low, high = in_groups(codes, 2).unbind(-1)
    return low | high << 4


def take(x: Tensor, columns: Tensor) -> Tensor:
    """These columns of every row, or for each matrix of a stack its own."""
    return as_bits(x).gather(-1, columns[..., None, :].expand(*x.shape[:-1], -1)).view(x.dtype)


def as_bits(x: Tensor) -> Tensor:
    """PyTorch cannot gather float8."""
    return x.view(torch.uint8) if x.element_size() == 1 else x


def _e2m1_values(codes: Tensor) -> Tensor:
    """A code's bits at the bottom of fp16's exponent are its value times 2^-14."""
    wide = codes.short()
    return ((wide & 7) << 9 | (wide & 8) << 12).view(torch.float16).float() * 2**14
