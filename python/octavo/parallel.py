"""Slices of quantised weights and layers, for `torch.distributed`. No weight changes its value."""

from dataclasses import replace
from typing import TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from octavo._arguments import wrong_type
from octavo._four_bit.records import repack
from octavo._four_bit.slicing import select_columns, select_rows
from octavo._four_bit.stored import as_bits
from octavo._int4.layout import GROUP
from octavo._int4.slicing import int4_channels, int4_columns, int4_experts
from octavo._int4.weight import Int4Weight
from octavo._matmul import linear
from octavo._operands import AnyWeight
from octavo._regrid import joined, pieces
from octavo._weight import FourBitWeight
from octavo.nn import QuantizedExperts, QuantizedLinear
from octavo.nn._any_experts import experts_of
from octavo.nn._linear import linear_of

__all__ = ["column_parallel", "expert_parallel", "row_parallel", "shard"]

_Weight = TypeVar("_Weight", bound=AnyWeight)


def shard(x: _Weight, dim: int, rank: int, world_size: int, *, parts: int = 1) -> _Weight:
    """A copy of one rank's equal share of an axis.

    Where shares cut blocks, every rank's scales are repeated onto the same finer grid. A 4-bit
    `Weight` gets a `g_idx` instead if the kernels have no such grid. An `Int4Weight`'s groups
    cannot be cut, so a share of its last axis begins with the rest of its first group, and its
    activations need as many zeros in front.

    Args:
        parts: How many equal matrices are fused along the axis. The rank takes a share of each.
    """
    if not isinstance(x, AnyWeight):
        raise wrong_type("x", "a Weight, a QuantizedTensor or an Int4Weight", x)
    axes = len(x.shape)
    if not -axes <= dim < axes:
        raise ValueError(f"dim: expected one of {axes} axes, got {dim}")
    if not 0 <= rank < world_size:
        raise ValueError(f"rank: expected one of {world_size} ranks, got {rank}")
    if parts < 1 or x.shape[dim] == 0 or x.shape[dim] % (parts * world_size):
        raise ValueError(
            f"x: expected {parts * world_size} equal shares of axis {dim}, got {list(x.shape)}"
        )
    dim = dim % axes - axes
    if isinstance(x, FourBitWeight):
        return cast(_Weight, _shard_repacked(x, dim, rank, world_size, parts))
    if isinstance(x, Int4Weight):
        return cast(_Weight, _shard_packed(x, dim, rank, world_size, parts))
    return cast(_Weight, joined(pieces(x, dim, parts * world_size)[rank::world_size], dim))


def column_parallel(
    layer: QuantizedLinear, group: "dist.ProcessGroup | None" = None, *, parts: int = 1
) -> QuantizedLinear:
    """A layer that takes the whole input, and gives this rank's share of the output."""
    if not isinstance(layer, QuantizedLinear):
        raise wrong_type("layer", "a linear layer from octavo.nn", layer)
    place = _place_in(group)
    weight = shard(layer.quantized, 0, *place, parts=parts)
    bias = None if layer.bias is None else _share(layer.bias, *place, parts)
    return linear_of(weight, bias, layer.input_format)


def row_parallel(
    layer: QuantizedLinear | QuantizedExperts, group: "dist.ProcessGroup | None" = None
) -> torch.nn.Module:
    """A layer that takes this rank's share of the input, and gives every rank the whole output.

    Experts take the whole input, and each rank has a share of every expert's width.
    """
    place = _place_in(group)
    if isinstance(layer, QuantizedExperts):
        return _SummedExperts(_share_of_width(layer, *place), group)
    if not isinstance(layer, QuantizedLinear):
        raise wrong_type("layer", "a layer from octavo.nn", layer)
    share = linear_of(shard(layer.quantized, 1, *place), layer.bias, layer.input_format)
    return _SummedLinear(share, layer.in_features // place[1], group)


def expert_parallel(
    layer: QuantizedExperts, group: "dist.ProcessGroup | None" = None
) -> torch.nn.Module:
    """A layer with this rank's share of the experts. Every rank has the whole input and output."""
    if not isinstance(layer, QuantizedExperts):
        raise wrong_type("layer", "a layer of experts from octavo.nn", layer)
    rank, world_size = _place_in(group)
    if layer.num_experts < world_size:
        raise ValueError(f"layer: expected at least {world_size} experts, got {layer.num_experts}")
    share = torch.arange(layer.num_experts).tensor_split(world_size)[rank]
    gate_up, down = (_experts_in(weight, share.to(weight.device)) for weight in layer.quantized)
    biases = [None if bias is None else bias[share] for bias in layer.biases]
    first_expert = layer.first_expert + int(share[0])
    return _SummedExperts(_experts_like(layer, gate_up, down, biases, first_expert), group)


def _experts_in(x: AnyWeight, experts: Tensor) -> AnyWeight:
    if isinstance(x, FourBitWeight):
        return FourBitWeight.over(repack(select_rows(x.stored(), 0, experts)))
    if isinstance(x, Int4Weight):
        return int4_experts(x, experts)
    codes = as_bits(x.codes)[experts].view(x.codes.dtype)
    return replace(x, codes=codes, scales=x.scales[experts])


def _share_of_width(layer: QuantizedExperts, rank: int, world_size: int) -> QuantizedExperts:
    (gate_up, down), (gate_up_bias, down_bias) = layer.quantized, layer.biases
    parts, width = 2 if layer.gate.layout == "halves" else 1, down.shape[-1]
    if isinstance(gate_up, Int4Weight) and isinstance(down, Int4Weight):
        first, end = _whole_groups(width, rank, world_size)
        rows = _rows_for(first, end, gate_up, width, parts)
        gate_up, down = int4_channels(gate_up, rows), int4_columns(down, first, end)
    else:
        first, end = rank * width // world_size, (rank + 1) * width // world_size
        down = shard(down, 2, rank, world_size)
        rows = _rows_for(first, end, gate_up, width, parts)
        gate_up = shard(gate_up, 1, rank, world_size, parts=parts)
    biases = [
        None if gate_up_bias is None else gate_up_bias[:, rows],
        down_bias if rank == 0 else None,  # The sum must hold it once.
    ]
    return _experts_like(layer, gate_up, down, biases, layer.first_expert)


def _whole_groups(width: int, rank: int, world_size: int) -> tuple[int, int]:
    """Where a rank's share of QServe's groups begins and ends, as they cannot be cut."""
    groups = -(-width // GROUP)
    if groups < world_size:
        raise ValueError(f"layer: expected at least {world_size} groups of {GROUP}, got {groups}")
    first, end = (each * groups // world_size * GROUP for each in (rank, rank + 1))
    return first, min(end, width)


def _rows_for(first: int, end: int, gate_up: AnyWeight, width: int, parts: int) -> Tensor:
    """The rows that make these hidden values."""
    rows = torch.arange(gate_up.shape[1], device=gate_up.device)
    return rows.view(parts, width, -1)[:, first:end].flatten()


def _experts_like(
    whole: QuantizedExperts,
    gate_up: AnyWeight,
    down: AnyWeight,
    biases: list[Tensor | None],
    first_expert: int,
) -> QuantizedExperts:
    return experts_of(
        gate_up, down, gate=whole.gate, limit=whole.limit, gate_up_bias=biases[0],
        down_bias=biases[1], first_expert=first_expert, activation=whole.activation,
        input_format=whole.input_format,
    )  # fmt: skip


def _place_in(group: "dist.ProcessGroup | None") -> tuple[int, int]:
    return dist.get_rank(group), dist.get_world_size(group)


def _share(values: Tensor, rank: int, world_size: int, parts: int) -> Tensor:
    return values.view(parts, world_size, -1)[:, rank].flatten().clone()


def _shard_repacked(
    x: FourBitWeight, dim: int, rank: int, world_size: int, parts: int
) -> FourBitWeight:
    index = _share(torch.arange(x.shape[dim], device=x.device), rank, world_size, parts)
    if dim == -1:
        return FourBitWeight.over(repack(select_columns(x.stored(), index, len(index) // parts)))
    return FourBitWeight.over(repack(select_rows(x.stored(), len(x.shape) + dim, index)))


def _shard_packed(x: Int4Weight, dim: int, rank: int, world_size: int, parts: int) -> Int4Weight:
    if dim < -1:
        index = _share(torch.arange(x.shape[dim], device=x.device), rank, world_size, parts)
        return int4_channels(x, index) if dim == -2 else int4_experts(x, index)
    if parts > 1:
        raise ValueError(f"parts: expected 1 for an Int4Weight's last axis, got {parts}")
    width = x.shape[-1] // world_size
    return int4_columns(x, rank * width, (rank + 1) * width)


class _SummedLinear(torch.nn.Module):
    def __init__(
        self, share: QuantizedLinear, width: int, group: "dist.ProcessGroup | None"
    ) -> None:
        super().__init__()
        self.share, self.in_features, self._group = share, width, group

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[-1] != self.in_features:
            raise ValueError(
                f"x: expected this rank's {self.in_features} columns, got shape {list(x.shape)}"
            )
        if zeros := self.share.in_features - self.in_features:
            x = pad(x, (zeros, 0))
        total = linear(
            x, self.share.quantized, out_dtype=torch.float32, input_format=self.share.input_format
        )
        dist.all_reduce(total, group=self._group)
        return (total if self.share.bias is None else total + self.share.bias).to(x.dtype)


class _SummedExperts(torch.nn.Module):
    def __init__(self, share: QuantizedExperts, group: "dist.ProcessGroup | None") -> None:
        super().__init__()
        self.share, self._group = share, group

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        total: Tensor = self.share(
            hidden_states, top_k_index, top_k_weights, out_dtype=torch.float32
        )
        dist.all_reduce(total, group=self._group)
        return total.to(hidden_states.dtype)
