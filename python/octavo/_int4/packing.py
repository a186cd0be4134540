"""Between packed weights and plain codes."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from octavo._arguments import check_tensors, wrong_type
from octavo._int4 import layout
from octavo._int4.weight import Int4Weight


class PlainInt4(NamedTuple):
    """The arguments of `pack_int4`."""

    codes: Tensor
    zero_points: Tensor
    scales: Tensor
    group_scales: Tensor | None


@torch.no_grad()
def pack_int4(
    codes: Tensor, zero_points: Tensor, scales: Tensor, group_scales: Tensor | None = None
) -> Int4Weight:
    """Packs and validates the weights `(code - zero_point) * group_scale * scale`.

    Args:
        codes: `[N, K]` integers from 0 to 15.
        zero_points: Shaped like `group_scales`, or `[N]` without those.
        scales: `[N]`, in bf16, fp16 or fp32.
        group_scales: `[N, ceil(K / 128)]` integers. Without them the weights are per-channel.
    """
    check_tensors(codes=codes, zero_points=zero_points, scales=scales)
    check_matrix("codes", codes)
    n, k = codes.shape
    _check_integers("codes", codes, 0, 15)
    _check_like("scales", scales, [n], codes)
    rows = -n % layout.PACK
    packed = layout.interleave(pad(codes.to(torch.uint8), (0, -k % layout.GROUP, 0, rows)))
    if group_scales is None:
        _check_like("zero_points", zero_points, [n], codes)
        zeros = (zero_points * scales.float()).to(scales.dtype)
        if not zeros.isfinite().all():
            raise ValueError(
                f"zero_points * scales: expected finite {scales.dtype} values, got others"
            )
        return Int4Weight(packed, pad(scales, (0, rows)), zeros=pad(zeros, (0, rows)), shape=(n, k))

    check_tensors(group_scales=group_scales)
    for name, tensor in (("group_scales", group_scales), ("zero_points", zero_points)):
        _check_like(name, tensor, [n, (k + layout.GROUP - 1) // layout.GROUP], codes)
    # Three decimals forgive the rounding in `unpack_int4`'s quotients, but no real fraction.
    zeros = (-zero_points.double() * group_scales).round(decimals=3)
    _check_integers("group_scales", group_scales, -128, 127)
    _check_integers("zero_points * group_scales", -zeros, -127, 128)
    stored_scales, stored_zeros = (
        layout.interleave_groups(pad(each.to(torch.int8), (0, 0, 0, rows)))
        for each in (group_scales, zeros)
    )
    return Int4Weight(
        packed,
        pad(scales, (0, rows)),
        group_scales=stored_scales,
        group_zeros=stored_zeros,
        shape=(n, k),
    )


def unpack_int4(weight: Int4Weight) -> PlainInt4:
    """What `pack_int4` would make this weight from.

    Zero points are fp32, as the format stores only their products with a scale.
    """
    if not isinstance(weight, Int4Weight):
        raise wrong_type("weight", "an Int4Weight", weight)
    if len(weight.shape) != 2:
        raise ValueError(f"weight: expected one matrix, got shape {list(weight.shape)}")
    n, k = weight.shape
    codes, scales = layout.deinterleave(weight.packed)[:n, :k], weight.scales[:n]
    if weight.zeros is not None:
        return PlainInt4(codes, _ratio("zeros", weight.zeros[:n], scales), scales, None)
    group_scales, group_zeros = (
        layout.deinterleave_groups(each)[:n]
        for each in (weight.group_scales, weight.group_zeros)
        if each is not None
    )
    return PlainInt4(
        codes, _ratio("group_zeros", -group_zeros.int(), group_scales), scales, group_scales
    )


def check_matrix(name: str, matrix: Tensor) -> None:
    if matrix.dim() != 2 or matrix.shape[1] > layout.MAX_COLS:
        raise ValueError(
            f"{name}: expected shape [N, K] with K under {layout.MAX_COLS + 1}, beyond which int32 "
            f"could overflow, got {list(matrix.shape)}"
        )


def _ratio(name: str, products: Tensor, scales: Tensor) -> Tensor:
    if ((scales == 0) & (products != 0)).any():
        raise ValueError(f"weight.{name}: expected 0 where the scale is 0, to have a zero point")
    return products.float() / scales.float().where(scales != 0, 1)


def _check_like(name: str, tensor: Tensor, shape: list[int], codes: Tensor) -> None:
    if list(tensor.shape) != shape or tensor.device != codes.device:
        raise ValueError(
            f"{name}: expected shape {shape} on {codes.device}, "
            f"got {list(tensor.shape)} on {tensor.device}"
        )


def _check_integers(name: str, tensor: Tensor, least: int, most: int) -> None:
    if tensor.numel() == 0:
        return
    low, high = (float(each) for each in tensor.aminmax())
    if not least <= low <= high <= most or (tensor.is_floating_point() and tensor.frac().any()):
        raise ValueError(
            f"{name}: expected integers from {least} to {most}, got {low:g} to {high:g}"
        )
