"""Layouts of scales that other libraries want."""

import torch
from torch import Tensor


def column_major(scales: Tensor, padding: int) -> Tensor:
    """A copy with each matrix's columns together, padded to a multiple of `padding`."""
    rows = scales.shape[-2]
    padded = torch.nn.functional.pad(scales.mT, (0, -rows % padding))
    return padded.contiguous().mT[..., :rows, :]
