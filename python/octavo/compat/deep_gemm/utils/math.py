"""Rounding, and casts to FP8 that return codes and scales."""

from collections.abc import Callable
from typing import NoReturn

import torch
from torch import Tensor

from octavo._quantize import quantize
from octavo.compat.deep_gemm._absent import for_blackwell, refusal


def ceil_div(x: int, y: int) -> int:
    return -(-x // y)


def align(x: int, y: int) -> int:
    return x + -x % y


def ceil_to_ue8m0(x: Tensor) -> Tensor:
    """Each magnitude, rounded up to a power of two that is a normal fp32 number."""
    magnitude = x.float().abs().clamp(2.0**-126, 2.0**127)
    fraction, _ = torch.frexp(magnitude)
    return torch.where(fraction == 0.5, magnitude, magnitude / fraction)


def per_token_cast_to_fp8(
    x: Tensor, use_ue8m0: bool, gran_k: int = 128, use_packed_ue8m0: bool = False
) -> tuple[Tensor, Tensor]:
    if use_packed_ue8m0:
        raise for_blackwell("use_packed_ue8m0")
    return _cast(x, (1, gran_k), use_ue8m0)


def per_block_cast_to_fp8(x: Tensor, use_ue8m0: bool, gran_k: int = 128) -> tuple[Tensor, Tensor]:
    return _cast(x, (gran_k, gran_k), use_ue8m0)


def _cast(x: Tensor, block: tuple[int, int], use_ue8m0: bool) -> tuple[Tensor, Tensor]:
    result = quantize(x, block, scale_format="ue8m0" if use_ue8m0 else "fp32")
    return result.codes, result.scales


def __getattr__(name: str) -> Callable[..., NoReturn]:
    return refusal(__name__, name)
