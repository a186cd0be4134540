"""The shape and type of scales, and the layouts that other libraries want for them."""

from collections.abc import Sequence

import torch
from torch import Tensor


def scales_shape(codes: Sequence[int], block: tuple[int, int]) -> list[int]:
    *stack, rows, cols = codes
    return [*stack, -(-rows // block[0]), -(-cols // block[1])]


def as_floats(scales: Tensor) -> Tensor:
    """Scales that are stored as plain bytes are E8M0."""
    return scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales


def column_major(scales: Tensor, padding: int) -> Tensor:
    """A copy with each matrix's columns together, padded to a multiple of `padding`."""
    rows = scales.shape[-2]
    padded = torch.nn.functional.pad(scales.mT, (0, -rows % padding))
    return padded.contiguous().mT[..., :rows, :]
