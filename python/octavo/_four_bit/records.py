"""4-bit weights in the kernels' own layout, which may change and so is never saved."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace

import torch
from torch import Tensor

from octavo import _native
from octavo._four_bit.order import order_for, restored
from octavo._four_bit.stored import Stored, bands, in_groups, matrices

CLOSE_COLS, CLOSE_EXPONENTS = 128, 11  # See `FourBitFormat::has_close_scales`.


@dataclass(frozen=True)
class Layout:
    """All of a repacked weight but its tensors."""

    format: str
    shape: torch.Size
    group_size: int
    scale_type: torch.dtype
    has_zeros: bool
    # These are what the operators take. The sizes differ from those above if there is an order.
    native_format: int = field(compare=False)  # It also says whether the scales are close.
    native_cols: int
    native_group_size: int


@dataclass(frozen=True, eq=False)
class Repacked:
    layout: Layout
    records: Tensor
    channel_scales: Tensor
    # These three are there if the columns were reordered, and `Order` explains them.
    sources: Tensor | None
    places: Tensor | None
    firsts: Tensor | None
    # Both are small, and are kept to be given back as they came.
    global_scale: Tensor | None
    g_idx: Tensor | None

    def tensors(self) -> dict[str, Tensor | None]:
        return {name: getattr(self, name) for name in TENSORS}

    def to(self, device: torch.device) -> Repacked:
        """Every device has the same layout."""
        moved = (None if x is None else x.to(device) for x in self.tensors().values())
        return Repacked(self.layout, *moved)  # type: ignore[arg-type]

    def is_like(self, other: Repacked) -> bool:
        def forms(each: Repacked) -> list[object]:
            return [None if x is None else (x.shape, x.dtype) for x in each.tensors().values()]

        return self.layout == other.layout and forms(self) == forms(other)

    def copy_(self, other: Repacked) -> Repacked:
        for ours, theirs in zip(self.tensors().values(), other.tensors().values(), strict=True):
            if ours is not None and theirs is not None:
                ours.copy_(theirs)
        return replace(self, layout=other.layout)

    def arguments(self) -> tuple[object, ...]:
        """As the operators take it."""
        layout = self.layout
        sizes = layout.shape[-2], layout.native_cols, 1, layout.native_group_size
        return self.records, self.channel_scales, None, None, layout.native_format, *sizes


TENSORS = tuple(each.name for each in fields(Repacked)[1:])


def repack(stored: Stored) -> Repacked:
    order = order_for(stored)
    ordered = stored if order is None else order.apply(stored)
    has_zeros, scale_type = stored.zeros is not None, stored.scales.dtype
    is_close = scale_type == torch.uint8 and _has_close_scales(ordered)
    native = _native.four_bit_format(scale_type, has_zeros, is_close)
    sizes = ordered.shape[-1], ordered.group_size
    (*stack, rows, _), new = stored.shape, stored.codes.new_empty
    repacked = Repacked(
        Layout(
            stored.format, stored.shape, stored.group_size, scale_type, has_zeros, native, *sizes
        ),
        new((*stack, *_native.records_shape(native, rows, *sizes)), dtype=torch.int8),
        new((*stack, rows, 1), dtype=torch.float32),
        None if order is None else order.sources(),
        None if order is None else order.places.int(),
        None if order is None else order.firsts.int(),
        _copy(stored.global_scale),
        _copy(stored.g_idx),
    )
    _move(_native.repack, repacked, ordered)
    return repacked


def unpack(repacked: Repacked) -> Stored:
    layout, new = repacked.layout, repacked.records.new_empty
    rows, cols, size = layout.shape[:-1], layout.native_cols, layout.native_group_size
    groups = (*rows, -(-cols // size))
    stored = Stored(
        layout.format,
        new((*rows, -(-cols // 2)), dtype=torch.uint8),
        new(groups, dtype=layout.scale_type),
        size,
        new(groups, dtype=torch.uint8) if layout.has_zeros else None,
        None if repacked.global_scale is None else new((*rows, 1), dtype=torch.float32),
        None,
        torch.Size((*rows, cols)),
    )
    _move(_native.unpack, repacked, stored)
    if repacked.places is not None and repacked.firsts is not None:
        stored = restored(stored, repacked.places, repacked.firsts)
    return replace(
        stored, group_size=layout.group_size, global_scale=_copy(repacked.global_scale),
        g_idx=_copy(repacked.g_idx), shape=layout.shape,
    )  # fmt: skip


def _copy(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.clone(memory_format=torch.contiguous_format)


def _move(operator: Callable[..., object], repacked: Repacked, stored: Stored) -> None:
    layout = repacked.layout
    sizes = layout.native_format, layout.native_cols, layout.native_group_size
    parts = stored.codes, stored.scales, stored.zeros, stored.global_scales()
    for matrix in matrices(stored.shape):
        own = (None if x is None else x[matrix] for x in parts)
        operator(repacked.records[matrix], repacked.channel_scales[matrix], *sizes, *own)


def _has_close_scales(stored: Stored) -> bool:
    if stored.codes.is_meta:
        return False
    is_close = stored.codes.new_ones((), dtype=torch.bool)
    neighbours = CLOSE_COLS // stored.group_size
    for band in bands(stored.shape):
        exponents = in_groups(stored.scales[band], neighbours)
        magnitudes = in_groups(stored.codes[band] & 0x77, stored.group_size // 2).amax(-1)
        is_far = exponents.amax(-1, keepdim=True) - exponents > CLOSE_EXPONENTS
        is_close &= ~(is_far & (in_groups(magnitudes, neighbours) != 0)).any()
    return bool(is_close)
