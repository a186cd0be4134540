"""Parts of a packed weight, as copies."""

from torch import Tensor
from torch.nn.functional import pad

from octavo._int4 import layout
from octavo._int4.weight import Int4Weight


def int4_channels(weight: Int4Weight, channels: Tensor) -> Int4Weight:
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
