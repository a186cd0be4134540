"""Quantisers fused with the step that comes before them."""

from torch import Tensor

from octavo import _native
from octavo._arguments import (
    Block,
    ScaleFormat,
    ScaleLayout,
    check_tensors,
    claim,
    resolve_block,
    scale_flags,
)
from octavo._quantize import QuantizedTensor


def silu_mul_quantize(
    gate_up: Tensor,
    block: int | None = 128,
    *,
    counts: Tensor | None = None,
    limit: float | None = None,
    scale_format: ScaleFormat = "fp32",
    scale_layout: ScaleLayout = "row_major",
    floor: float = 1e-4,
) -> QuantizedTensor:
    """Quantises `silu(gate) * up`, where the last axis holds the gate and then `up`.

    Args:
        block: The width that shares a scale. `None` stands for the whole row.
        counts: With `gate_up` of shape `[E, capacity, 2 * I]`, how many rows each expert has. The
            others are not read, and their codes and scales are left uninitialised.
        limit: First holds the gate below this, and `up` between this and its negative.

    The other arguments are those of `quantize`.
    """
    check_tensors(gate_up=gate_up)
    if counts is not None:
        check_tensors(counts=counts)
    width = _block_width(block, [size // 2 for size in gate_up.shape[-1:]])
    flags = scale_flags(scale_format, scale_layout)
    codes, scales = _native.silu_mul_quantize(gate_up, counts, limit, width, floor, *flags)
    return QuantizedTensor(codes, scales, width)


def rms_norm_quantize(
    x: Tensor,
    weight: Tensor,
    block: int | None = 128,
    *,
    residual: Tensor | None = None,
    epsilon: float = 1e-6,
    scale_format: ScaleFormat = "fp32",
    scale_layout: ScaleLayout = "row_major",
    floor: float = 1e-4,
) -> QuantizedTensor:
    """Quantises `x / sqrt(mean(x**2) + epsilon) * weight`, along the last axis.

    Args:
        block: The width that shares a scale. `None` stands for the whole row.
        residual: `x` is added to this in place, and the sum is what is normalised.

    The other arguments are those of `quantize`.
    """
    check_tensors(x=x, weight=weight)
    width = _block_width(block, list(x.shape))
    flags = scale_flags(scale_format, scale_layout)
    if residual is not None:
        claim("residual", residual)
    codes, scales = _native.rms_norm_quantize(x, weight, residual, epsilon, width, floor, *flags)
    return QuantizedTensor(codes, scales, width)


def _block_width(block: Block, shape: list[int]) -> int:
    rows, cols = resolve_block(block, shape)
    if rows != 1:
        raise ValueError(f"block: expected a width, got {block!r}")
    return cols
