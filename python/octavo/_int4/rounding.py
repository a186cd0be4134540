"""From floating-point weights to 4 bits."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from octavo._arguments import FLOATS, check_choice, check_tensors
from octavo._int4 import layout
from octavo._int4.packing import check_matrix, pack_int4
from octavo._int4.weight import Int4Weight, stack_of

# A group's step is at most 16, so a value within this stays inside int8 when it moves half a step.
INT8_RANGE = 119
LEAST_FP16 = 2.0**-24
# The shares of a group's or channel's range that the search tries. A longer run of values has
# further outliers, and gains from clipping more.
GROUP_SHARES = tuple(1 - step / 20 for step in range(8))
CHANNEL_SHARES = tuple(1 - step / 20 for step in range(16))


class _Grid(NamedTuple):
    """Sixteen evenly spaced levels for each run of values along the last axis."""

    step: Tensor
    zero_point: Tensor

    def codes(self, values: Tensor) -> Tensor:
        return (values / self.step).round_().add_(self.zero_point).clamp_(0, 15)

    def error(self, values: Tensor) -> Tensor:
        restored = self.codes(values).sub_(self.zero_point).mul_(self.step)
        return torch.linalg.vector_norm(restored.sub_(values), dim=-1, keepdim=True)  # type: ignore[no-any-return]


@torch.no_grad()
def quantize_int4(
    weight: Tensor, group_size: int | None = 128, *, search: bool = True
) -> Int4Weight:
    """Quantises a bf16, fp16 or fp32 matrix of any size, or a stack of them, to 4 bits.

    Args:
        group_size: 128, or `None` for per-channel weights.
        search: Clips each group's range where that lowers its squared error. Without it, the
            levels span the whole range.
    """
    check_tensors(weight=weight)
    if weight.dim() == 3 and len(weight) > 0:
        return stack_of([quantize_int4(each, group_size, search=search) for each in weight])
    check_matrix("weight", weight)
    check_choice("weight", weight.dtype, FLOATS)
    check_choice("group_size", group_size, (layout.GROUP, None))
    n, k = weight.shape
    # Zeros change no range, as each already includes 0. There is always at least one group.
    padding = (0, -k % layout.GROUP if k else layout.GROUP)
    round_band = _by_channel if group_size is None else _by_group
    bands = [round_band(pad(weight[rows].float(), padding), search) for rows in layout.bands(n, k)]
    with torch.autocast("cpu", enabled=False):  # Under bf16's, `cat` refuses fp16.
        codes, zero_points, scales, *groups = map(torch.cat, zip(*bands, strict=True))
    if not scales.isfinite().all():
        channel = int((~scales.isfinite()).nonzero()[0])
        raise ValueError(
            "weight: expected finite values with a scale that fits fp16, "
            f"but channel {channel} reaches {float(weight[channel].abs().max()):g}"
        )
    if not groups:
        return pack_int4(codes[:, :k], zero_points, scales)
    count = (k + layout.GROUP - 1) // layout.GROUP
    return pack_int4(codes[:, :k], zero_points[:, :count], scales, groups[0][:, :count])


def _by_group(values: Tensor, search: bool) -> tuple[Tensor, ...]:
    scales = _as_fp16(values.abs().amax(1, keepdim=True) / INT8_RANGE)
    groups = (values / scales).clamp_(-INT8_RANGE, INT8_RANGE).unflatten(1, (-1, layout.GROUP))
    rounded = groups.round()
    shares = GROUP_SHARES if search else (1.0,)
    grid = _best_grid(groups, rounded, shares, _as_integer)
    # Plain rounding goes by way of int8, as QServe's does. The search has no need to round twice.
    codes = grid.codes(groups if search else rounded).flatten(1).to(torch.uint8)
    return codes, grid.zero_point[..., 0], scales[:, 0].half(), grid.step[..., 0]


def _by_channel(values: Tensor, search: bool) -> tuple[Tensor, ...]:
    grid = _best_grid(values, values, CHANNEL_SHARES if search else (1.0,), _as_fp16)
    # The format stores the zero point's product with the scale, so that must fit fp16 too.
    scales = grid.step.where((grid.step * grid.zero_point).half().isfinite(), torch.inf)
    return grid.codes(values).to(torch.uint8), grid.zero_point[:, 0], scales[:, 0].half()


def _best_grid(
    values: Tensor,
    bounded: Tensor,
    shares: tuple[float, ...],
    representable: Callable[[Tensor], Tensor],
) -> _Grid:
    """The grid with the least error on `values`, among those that span a share of `bounded`."""
    low = bounded.amin(-1, keepdim=True).clamp_(max=0)
    high = bounded.amax(-1, keepdim=True).clamp_(min=0)

    def spanning(share: float) -> _Grid:
        step = representable((high - low) * share / 15)
        return _Grid(step, (-low * share / step).round_().clamp_(max=15))

    best = spanning(shares[0])
    least = best.error(values)
    for grid in map(spanning, shares[1:]):
        error = grid.error(values)
        better = error < least
        best = _Grid(*(new.where(better, old) for new, old in zip(grid, best, strict=True)))
        least = error.where(better, least)
    return best


def _as_integer(steps: Tensor) -> Tensor:
    # A GPU divides by multiplying, and may leave a whole number a hair too large.
    return (steps - 1e-4).ceil_().clamp_(min=1)


def _as_fp16(scales: Tensor) -> Tensor:
    """Subnormal scales are so coarse that rounding down would clip, so they are rounded up."""
    subnormal = (scales / LEAST_FP16).ceil_().clamp_(min=1) * LEAST_FP16
    return subnormal.where(scales < torch.finfo(torch.float16).tiny, scales).half().float()
