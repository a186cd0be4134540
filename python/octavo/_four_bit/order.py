"""Puts columns in an order that the kernels can read: group by group, and all groups alike.

Act-order, groups of an odd size and shards that cut a group all come down to this. A group that is
too short is padded with weights of zero, and one that is too long becomes several with one scale.
The inputs are then gathered into the same order.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from octavo._four_bit.stored import (
    FORMATS,
    SYMMETRIC_ZERO,
    Stored,
    bands,
    join_nibbles,
    of_band,
    split_nibbles,
    take,
)

LEAST_GROUP = 16  # The kernels take its multiples, or one group for all of K.
QUICK_GROUP = 32  # Narrower groups take a slower decoder.
SPARE = 1.125  # The padding that wider groups are worth.


@dataclass(frozen=True, eq=False)
class Order:
    """The tensors have a leading axis where each expert has an order of its own."""

    group_size: int
    cols: int
    places: Tensor  # Where each stored column goes.
    firsts: Tensor  # The first of the new groups that each stored group becomes.

    @staticmethod
    def of(format: str, groups: Tensor, count: int) -> Order:
        """For columns that belong to these groups, of `count` in all."""
        sizes = groups.new_zeros((*groups.shape[:-1], count))
        sizes.scatter_add_(-1, groups, torch.ones_like(groups))
        kept = sizes.clamp(min=1)  # Even an empty group must give its scale back.

        def firsts_for(size: int) -> Tensor:
            parts = (kept + size - 1) // size
            return parts.cumsum(-1) - parts

        fixed, largest = FORMATS[format].group_size, int(kept.max())
        choices = [fixed] if fixed else [largest + -largest % QUICK_GROUP, QUICK_GROUP, LEAST_GROUP]
        widths = {
            size: int((firsts_for(size)[..., -1] * size + kept[..., -1]).max()) for size in choices
        }
        size = next(size for size in choices if widths[size] <= SPARE * min(widths.values()))
        firsts = firsts_for(size)
        ranks = groups.argsort(stable=True).argsort()
        shifts = firsts * size - (sizes.cumsum(-1) - sizes)
        # Rows of inputs that are a multiple of this wide need no second copy to align them.
        cols = widths[size] + -widths[size] % LEAST_GROUP
        return Order(size, cols, ranks + shifts.gather(-1, groups), firsts)

    def sources(self) -> Tensor:
        """The input for each new column. Padding takes the first, which its zeros cancel."""
        columns = torch.arange(self.places.shape[-1], device=self.places.device)
        sources = columns.new_zeros((*self.places.shape[:-1], self.cols))
        return sources.scatter_(-1, self.places, columns.expand_as(self.places))

    def apply(self, stored: Stored) -> Stored:
        columns = torch.arange(self.cols, device=self.places.device)
        new_groups = columns[: -(-self.cols // self.group_size)].expand(*self.firsts.shape[:-1], -1)
        old_groups = torch.searchsorted(self.firsts, new_groups.contiguous(), right=True) - 1
        zeros = None if stored.zeros is None else take(stored.zeros, old_groups)
        zero = SYMMETRIC_ZERO if FORMATS[stored.format].is_integer else 0
        codes = stored.codes.new_empty((*stored.shape[:-1], self.cols // 2))
        for band in bands(stored.shape):
            old = split_nibbles(stored.codes[band], stored.shape[-1])
            if zeros is None:
                new = old.new_full((len(old), self.cols), zero)
            else:
                new = take(zeros[band], columns // self.group_size)
            codes[band] = join_nibbles(
                new.scatter_(1, of_band(self.places, band).expand_as(old), old)
            )
        return replace(
            stored, codes=codes, scales=take(stored.scales, old_groups), zeros=zeros, g_idx=None,
            group_size=self.group_size, shape=torch.Size((*stored.shape[:-1], self.cols)),
        )  # fmt: skip


def order_for(stored: Stored) -> Order | None:
    """None if the kernels can read the columns as they lie."""
    cols, size, count = stored.shape[-1], stored.group_size, stored.scales.shape[-1]
    if cols == 0 or ((size % LEAST_GROUP == 0 or size >= cols) and stored.has_groups_in_order()):
        return None
    if not stored.codes.is_meta:
        return Order.of(stored.format, stored.groups(), count)
    order = Order.of(stored.format, torch.arange(cols, device="cpu") % count, count)  # Any will do.
    return replace(order, places=order.places.to("meta"), firsts=order.firsts.to("meta"))


def restored(ordered: Stored, places: Tensor, firsts: Tensor) -> Stored:
    """The codes, scales and zeros that `Order.apply` was given."""
    # After a layer's `to_empty`, these hold anything.
    places = places.long().clamp(0, ordered.shape[-1] - 1)
    firsts = firsts.long().clamp(0, ordered.scales.shape[-1] - 1)
    codes = ordered.codes.new_empty((*ordered.shape[:-1], -(-places.shape[-1] // 2)))
    for band in bands(ordered.shape):
        new = split_nibbles(ordered.codes[band], ordered.shape[-1])
        codes[band] = join_nibbles(take(new, of_band(places, band)))
    zeros = None if ordered.zeros is None else take(ordered.zeros, firsts)
    return replace(ordered, codes=codes, scales=take(ordered.scales, firsts), zeros=zeros)
