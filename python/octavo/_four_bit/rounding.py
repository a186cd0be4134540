"""Rounds weights to the nearest values of each 4-bit format."""

import torch
from torch import Tensor

from octavo._four_bit.stored import (
    FORMATS,
    SYMMETRIC_ZERO,
    Stored,
    bands,
    in_groups,
    join_nibbles,
)

LARGEST_CODE = 15
LARGEST_E2M1 = 6
LARGEST_FP8 = 448
E8M0_BIAS = 127

_Rounded = tuple[Tensor, Tensor, Tensor | None]  # Codes, scales and zeros.


def quantize(
    weight: Tensor, format: str, group_size: int, symmetric: bool, shared: float | None = None
) -> Stored:
    """`shared` is the largest size among matrices that are all to have one global scale."""
    *rows, cols = weight.shape
    largest = _largest_of_each_matrix(weight)
    if not weight.is_meta and not largest.isfinite().all():
        raise ValueError(f"weight: expected finite values for {format}, got {float(largest.max())}")
    scale_type, global_scale = FORMATS[format].scale_types[0], None
    if FORMATS[format].has_global_scale:
        largest = largest if shared is None else torch.full_like(largest, shared)
        global_scale = _at_least_tiny(largest * (1 / (LARGEST_E2M1 * LARGEST_FP8)))
        if shared is not None:  # Such a scale is saved as its reciprocal, and must survive that.
            global_scale = 1 / (1 / global_scale)
    elif FORMATS[format].is_integer and weight.dtype == torch.float16:
        scale_type = torch.float16  # Kernels are quickest with scales of the inputs' type.
    groups = (*rows, -(-cols // group_size))
    codes = weight.new_empty((*rows, -(-cols // 2)), dtype=torch.uint8)
    scales = weight.new_empty(groups, dtype=scale_type)
    zeros = None if symmetric else weight.new_empty(groups, dtype=torch.uint8)
    for band in bands(weight.shape):
        values = in_groups(weight[band].float(), min(group_size, max(cols, 1)))
        if global_scale is not None:
            rounded = _nvfp4(values / global_scale[band[:-1]])
        elif not FORMATS[format].is_integer:
            rounded = _mxfp4(values)
        else:
            rounded = (_symmetric_int4 if symmetric else _asymmetric_int4)(values, scale_type)
        codes[band] = join_nibbles(rounded[0].to(torch.uint8).flatten(1)[:, :cols])
        scales[band] = rounded[1][..., 0]
        if zeros is not None and rounded[2] is not None:
            zeros[band] = rounded[2][..., 0]
    return Stored(format, codes, scales, group_size, zeros, global_scale, None, weight.shape)


def _largest_of_each_matrix(weight: Tensor) -> Tensor:
    if weight.numel() == 0:
        return weight.new_zeros(weight.shape[:-2], dtype=torch.float32)
    return torch.maximum(weight.amax((-2, -1)), -weight.amin((-2, -1))).float()


def _at_least_tiny(scales: Tensor) -> Tensor:
    return scales.clamp(min=torch.finfo(torch.float32).tiny)


def _in_steps(values: Tensor, scales: Tensor) -> Tensor:
    """Codes are chosen for a scale as it is stored. One that became zero suits any code."""
    return values / scales.float().where(scales.float() != 0, torch.inf)


def _asymmetric_int4(values: Tensor, scale_type: torch.dtype) -> _Rounded:
    low = values.amin(-1, keepdim=True).clamp(max=0)
    high = values.amax(-1, keepdim=True).clamp(min=0)
    scales = (high * (1 / LARGEST_CODE) - low * (1 / LARGEST_CODE)).to(scale_type)
    zeros = _in_steps(-low, scales).round().clamp(max=LARGEST_CODE)
    return (_in_steps(values, scales).round() + zeros).clamp(0, LARGEST_CODE), scales, zeros


def _symmetric_int4(values: Tensor, scale_type: torch.dtype) -> _Rounded:
    """The scale's sign gives the largest value the code for -8, which has no positive twin."""
    low, high = values.amin(-1, keepdim=True), values.amax(-1, keepdim=True)
    scales = (high.where(high > -low, low) / -SYMMETRIC_ZERO).to(scale_type)
    return (_in_steps(values, scales).round() + SYMMETRIC_ZERO).clamp(0, LARGEST_CODE), scales, None


def _mxfp4(values: Tensor) -> _Rounded:
    """The least power of two with which the largest value does not saturate."""
    fraction, exponent = torch.frexp(_at_least_tiny(values.abs().amax(-1, keepdim=True)))
    exponent = exponent - 3 + (fraction > LARGEST_E2M1 / 2**3)
    scales = (exponent + E8M0_BIAS).clamp(min=0).to(torch.uint8)
    return _e2m1(values / scales.view(torch.float8_e8m0fnu).float()), scales, None


def _nvfp4(values: Tensor) -> _Rounded:
    wanted = values.abs().amax(-1, keepdim=True) * (1 / LARGEST_E2M1)
    scales = wanted.clamp(max=LARGEST_FP8).to(torch.float8_e4m3fn)
    return _e2m1(_in_steps(values, scales)), scales, None


def _e2m1(values: Tensor) -> Tensor:
    """Codes are 0.5 apart up to 2, then 1 apart up to 4, and then 2. Ties go to the even one."""
    size = values.abs()
    codes = (size * 2).round().minimum(size.round() + 2).minimum((size / 2).round() + 4)
    return codes.clamp(max=7) + 8 * values.signbit()
