"""Puts inputs in the order of a weight's columns, for weights that had to be reordered."""

from collections.abc import Sequence
from typing import TypeVar, cast

import torch
from torch import Tensor

from octavo._arguments import check_devices
from octavo._quantize import QuantizedTensor
from octavo._weight import FourBitWeight

_Inputs = TypeVar("_Inputs", bound=Tensor | QuantizedTensor)


def is_reordered(weight: object) -> bool:
    return isinstance(weight, FourBitWeight) and weight.repacked.sources is not None


def gathered(
    name: str, x: _Inputs, weight: FourBitWeight, experts: Tensor | None = None
) -> _Inputs:
    """Where each expert has its own order, `experts` says whose each row is."""
    sources = weight.repacked.sources
    if sources is None:
        return x
    cols = weight.shape[-1]
    if len(x.shape) == 0 or x.shape[-1] != cols:
        raise ValueError(f"{name}: expected {cols} columns like the weight, got {list(x.shape)}")
    check_devices(**{name: x, "weight": weight})
    if sources.dim() > 1 and experts is None:  # The operator will name the fault.
        sources = sources[0]

    def gather(rows: Tensor) -> Tensor:
        index = sources if experts is None else sources[experts]
        return rows.detach().gather(-1, index.expand(*rows.shape[:-1], -1))

    if isinstance(x, Tensor):
        return cast(_Inputs, gather(x))
    if x.block[1] < cols:
        raise ValueError(f"{name}.block: expected a width of {cols} like b's, got {x.block[1]}")
    codes = gather(x.codes.view(torch.uint8)).view(x.codes.dtype)
    return cast(_Inputs, QuantizedTensor(codes, x.scales, (x.block[0], None)))


def gathered_groups(a: _Inputs, b: FourBitWeight, groups: Sequence[Tensor | None]) -> _Inputs:
    sources = b.repacked.sources
    if sources is None or sources.dim() == 1:
        return gathered("a", a, b)
    is_local = all(each is None or each.device == b.device for each in groups)
    return gathered("a", a, b, _owners(a.shape, len(sources), *groups) if is_local else None)


def _owners(
    shape: torch.Size,
    experts: int,
    counts: Tensor | None,
    starts: Tensor | None,
    offsets: Tensor | None,
    row_ids: Tensor | None,
) -> Tensor | None:
    """Each row's expert, or any for a row that has none. None if the shapes are wrong."""
    if counts is not None and starts is None:
        is_valid = len(shape) == 3 and shape[0] == experts
        return torch.arange(experts, device=counts.device)[:, None] if is_valid else None
    if len(shape) != 2:
        return None
    if row_ids is not None and row_ids.shape == shape[:1]:
        return row_ids.long().clamp(0, experts - 1)
    if offsets is not None and offsets.shape in ((experts,), (experts + 1,)):
        ends = offsets[-experts:].long().contiguous()
        rows = torch.arange(shape[0], device=ends.device)
        return torch.searchsorted(ends, rows, right=True).clamp(max=experts - 1)
    if counts is not None and starts is not None and counts.shape == starts.shape == (experts,):
        firsts, owners = starts.long().where(counts > 0, shape[0]).sort()
        rows = torch.arange(shape[0], device=firsts.device)
        return owners[(torch.searchsorted(firsts, rows, right=True) - 1).clamp(min=0)]
    return None
