"""The shape of FP8 scales, and the layouts that other libraries want for them."""

from collections.abc import Sequence

import torch
from torch import Tensor


def scales_shape(codes: Sequence[int], block: tuple[int, int]) -> list[int]:
    *stack, rows, cols = codes
    return [*stack, -(-rows // block[0]), -(-cols // block[1])]


def column_major(scales: Tensor, padding: int) -> Tensor:
    """A copy with each matrix's columns together, padded to a multiple of `padding`."""
    rows = scales.shape[-2]
    padded = torch.nn.functional.pad(scales.mT, (0, -rows % padding))
    return padded.contiguous().mT[..., :rows, :]
