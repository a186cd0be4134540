"""Parts of packed weights, and packed weights made of parts, as copies."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from octavo._int4 import layout
from octavo._int4.weight import Int4Weight, matrices_of, stack_of, tensors_of


def int4_channels(weight: Int4Weight, channels: Tensor) -> Int4Weight:
    if len(weight.shape) == 3:
        return stack_of([int4_channels(each, channels) for each in matrices_of(weight)])

    def taken(values: Tensor) -> Tensor:
        return pad(
            values[channels], (0, 0) * (values.dim() - 1) + (0, -len(channels) % layout.PACK)
        )

    def of_groups(values: Tensor | None) -> Tensor | None:
        if values is None:
            return None
        return layout.interleave_groups(taken(layout.deinterleave_groups(values)))

    return Int4Weight(
        layout.interleave(taken(layout.deinterleave(weight.packed))),
        taken(weight.scales),
        group_scales=of_groups(weight.group_scales),
        group_zeros=of_groups(weight.group_zeros),
        zeros=None if weight.zeros is None else taken(weight.zeros),
        shape=(len(channels), weight.shape[1]),
        check=False,
    )


def int4_columns(weight: Int4Weight, first: int, end: int) -> Int4Weight:
    """From the start of the group that holds `first`."""
    if len(weight.shape) == 3:
        return stack_of([int4_columns(each, first, end) for each in matrices_of(weight)])
    groups = slice(first // layout.GROUP, -(-end // layout.GROUP))
    n = len(weight.packed)
    by_group = weight.packed.reshape(n // layout.PACK, -1, layout.PACK * layout.GROUP // 2)

    def of_groups(values: Tensor | None) -> Tensor | None:
        return None if values is None else values[groups].clone()

    return Int4Weight(
        by_group[:, groups].reshape(n, -1).clone(),
        weight.scales,
        group_scales=of_groups(weight.group_scales),
        group_zeros=of_groups(weight.group_zeros),
        zeros=weight.zeros,
        shape=(weight.shape[0], end - groups.start * layout.GROUP),
        check=False,
    )


def int4_experts(stack: Int4Weight, experts: Tensor) -> Int4Weight:
    parts = {part: x[experts] for part, x in tensors_of(stack).items()}
    return Int4Weight(**parts, shape=(len(experts), *stack.shape[1:]), check=False)


def int4_joined(matrices: Sequence[Int4Weight]) -> Int4Weight:
    """One above the other, for matrices of the same shape and form."""
    (n, k), padded = matrices[0].shape, len(matrices[0].packed)
    parts: dict[str, Any] = {
        part: torch.cat([getattr(each, part) for each in matrices], 0 if part == "packed" else -1)
        for part in tensors_of(matrices[0])
    }
    whole = Int4Weight(**parts, shape=(len(matrices) * padded, k), check=False)
    if n == padded:
        return whole
    channels = torch.arange(whole.shape[0], device=whole.device).view(-1, padded)
    return int4_channels(whole, channels[:, :n].flatten())
