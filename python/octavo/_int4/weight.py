"""The packed weight, and its checks."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import SymInt, Tensor

from octavo import _native
from octavo._arguments import check_matrices, check_tensors
from octavo._int4 import layout

# What checkpoints call each attribute.
STORED_NAMES = {
    "packed": "qweight",
    "scales": "s1_scales",
    "group_scales": "s2_scales",
    "group_zeros": "s2_zeros",
    "zeros": "s1_szeros",
}


@dataclass(frozen=True, eq=False)
class Int4Weight:
    """4-bit weights of shape `[N, K]`, stored padded to multiples of 32 and 128.

    In a stack `[E, N, K]` of them, every tensor has a first axis for the experts.

    Args:
        packed: int8 `[N, K / 2]`: QServe's `qweight`.
        scales: `[N]`, in bf16, fp16 or fp32: its `s1_scales`.
        group_scales, group_zeros: int8 `[K / 128, N]`: its `s2_scales` and `s2_zeros`.
        zeros: `[N]`, in place of those two for per-channel weights: its `s1_szeros`.
        shape: The weight's own, if it was padded.
        check: Whether to `validate`, which reads every weight and waits for the device.
    """

    packed: Tensor
    scales: Tensor
    group_scales: Tensor | None
    group_zeros: Tensor | None
    zeros: Tensor | None
    shape: tuple[int, ...]

    def __init__(
        self,
        packed: Tensor,
        scales: Tensor,
        *,
        group_scales: Tensor | None = None,
        group_zeros: Tensor | None = None,
        zeros: Tensor | None = None,
        shape: Sequence[int] | None = None,
        check: bool = True,
    ) -> None:
        optional = {"group_scales": group_scales, "group_zeros": group_zeros, "zeros": zeros}
        given = {name: value for name, value in optional.items() if value is not None}
        if list(given) not in (["group_scales", "group_zeros"], ["zeros"]):
            raise ValueError(
                "weight: expected group_scales and group_zeros, or else zeros, "
                f"got {' and '.join(given) or 'none of them'}"
            )
        check_tensors(packed=packed, scales=scales, **given)
        check_matrices("packed", packed)
        if shape is None:
            shape = (*packed.shape[:-1], 2 * packed.shape[-1])
        is_whole = all(isinstance(size, (int, SymInt)) and size >= 0 for size in shape)
        if not is_whole or len(shape) != packed.dim() or tuple(shape[:-2]) != packed.shape[:-2]:
            sizes = ", ".join(map(str, (*packed.shape[:-2], "N", "K")))
            raise ValueError(f"shape: expected ({sizes}), got {shape!r}")
        fields = {"packed": packed, "scales": scales, "shape": tuple(shape), **optional}
        for name, value in fields.items():
            object.__setattr__(self, name, value)
        if check:
            self.validate()

    @property
    def device(self) -> torch.device:
        return self.packed.device

    def to(self, device: torch.device | str | int) -> Int4Weight:
        """The same values on another device."""
        device = torch.device(device)  # Refuses a dtype, which would destroy the codes.
        moved = {name: x.to(device) for name, x in tensors_of(self).items()}
        return Int4Weight(**moved, shape=self.shape, check=False)

    def validate(self) -> None:
        """Raises `ValueError` for a bad shape or type, or a weight that would overflow int8."""
        if len(self.shape) == 3:
            for matrix in matrices_of(self):
                matrix.validate()
            return
        no_rows = torch.empty(0, self.shape[1], dtype=torch.float32, device=self.device)
        _native.linear(no_rows, *unpack_weight(self), 0, None)  # Checks all but the values.
        if self.group_scales is None or self.packed.is_meta:
            return
        for rows, values in integers(self):
            outside = (values < -128) | (values > 127)
            if outside.any():
                n, k = outside.nonzero()[0].tolist()
                raise ValueError(
                    "weight: expected code * group scale + group zero from -128 to 127, "
                    f"got {int(values[n, k])} at [{rows.start + n}, {k}]"
                )


def tensors_of(weight: Int4Weight) -> dict[str, Any]:
    """By attribute, without those that it lacks."""
    return {part: x for part in STORED_NAMES if (x := getattr(weight, part)) is not None}


def int4_expert(stack: Int4Weight, expert: int) -> Int4Weight:
    """A view."""
    parts = {part: x[expert] for part, x in tensors_of(stack).items()}
    return Int4Weight(**parts, shape=stack.shape[1:], check=False)


def matrices_of(stack: Int4Weight) -> list[Int4Weight]:
    experts = stack.shape[0]
    for part, x in tensors_of(stack).items():
        if x.shape[:1] != (experts,):
            raise ValueError(f"weight.{part}: expected {experts} experts, got {list(x.shape)}")
    return [int4_expert(stack, expert) for expert in range(experts)]


def stack_of(matrices: Sequence[Int4Weight]) -> Int4Weight:
    """For one or more of the same shape and form."""
    parts: dict[str, Any] = {
        part: torch.stack([getattr(each, part) for each in matrices])
        for part in tensors_of(matrices[0])
    }
    return Int4Weight(**parts, shape=(len(matrices), *matrices[0].shape), check=False)


def unpack_weight(weight: Int4Weight) -> tuple[Tensor | int | None, ...]:
    """As the operators take it."""
    zeros = weight.zeros if weight.group_scales is None else weight.group_zeros
    tensors = weight.packed, weight.scales, weight.group_scales, zeros
    return *tensors, _native.FORMATS["qserve"], *weight.shape[-2:], 1, 1


def integers(weight: Int4Weight) -> Iterator[tuple[slice, Tensor]]:
    """`code * group scale + group zero` in int16, padding included, a band at a time."""
    n, k = weight.packed.shape[0], 2 * weight.packed.shape[1]
    for rows in layout.bands(n, k):
        values = layout.deinterleave(weight.packed[rows]).short()
        if weight.group_scales is not None and weight.group_zeros is not None:
            scales = layout.deinterleave_groups(weight.group_scales[:, rows])
            zeros = layout.deinterleave_groups(weight.group_zeros[:, rows])
            groups = values.unflatten(1, (k // layout.GROUP, layout.GROUP))
            values = (groups * scales[..., None] + zeros[..., None]).flatten(1)
        yield rows, values


def dequantize_weight(weight: Int4Weight, dtype: torch.dtype) -> Tensor:
    def band(rows: slice, values: Tensor) -> Tensor:
        scaled = values * weight.scales[rows, None].float()
        return (scaled if weight.zeros is None else scaled - weight.zeros[rows, None]).to(dtype)

    if len(weight.shape) == 3:
        stack = weight.packed.new_empty(weight.shape, dtype=dtype)
        for values, matrix in zip(stack, matrices_of(weight), strict=True):
            values.copy_(dequantize_weight(matrix, dtype))
        return stack
    n, k = weight.shape
    with torch.autocast("cpu", enabled=False):  # Under bf16's, `cat` refuses fp16.
        return torch.cat([band(*each) for each in integers(weight)])[:n, :k].contiguous()
