"""The contiguous layouts, as `grouped_matmul` takes them."""

from typing import Any

import torch
from torch import Tensor

from octavo import _native
from octavo._arguments import check_tensors, claim
from octavo.compat.deep_gemm._settings import BLOCK, settings


def groups_of(
    layout: Tensor, experts: int, d: Tensor, has_ends: bool, clears: bool
) -> dict[str, Any]:
    """Also zeroes the padding of `d`, which with an expert for each row is not optional."""
    check_tensors(grouped_layout=layout)
    claim("d", d)
    if has_ends:
        if layout.shape != (experts,):
            raise ValueError(
                f"grouped_layout: expected an end for each of {experts} experts, "
                f"got shape {list(layout.shape)}"
            )
        starts, counts = _native.prepare_padding(layout, settings.alignment, d, clears)
        return {"starts": starts, "counts": counts}
    groups = {"row_ids": layout} if settings.alignment % BLOCK == 0 else _runs(layout, experts)
    _native.prepare_padding(layout, 0, d, True)
    return groups


def _runs(ids: Tensor, experts: int) -> dict[str, Any]:
    """`row_ids` cannot start between multiples of 128. Here each expert must have one run."""
    places = (ids.long() + 1).clamp(0, experts + 1)  # Padding and wild ids count at the two ends.
    rows = torch.arange(ids.numel(), device=ids.device)
    blank = rows.new_zeros(experts + 2)
    starts = blank.scatter_reduce(0, places, rows, "amin", include_self=False)[1:-1]
    counts = blank.scatter_add(0, places, torch.ones_like(rows))
    if ids.is_cpu and not torch.compiler.is_compiling():
        runs = ids.unique_consecutive()
        if counts[-1] or (runs >= 0).sum() != counts[1:].count_nonzero():
            raise ValueError(
                f"grouped_layout: expected at most one run of rows for each of {experts} experts"
            )
    return {"starts": starts, "counts": counts[1:-1]}
