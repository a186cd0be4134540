"""Random operands. Large matmuls are limited by power, so zeros would flatter them."""

import math

import torch

from octavo._bench.timing import rotation_length
from octavo._quantize import QuantizedTensor


def random_quantized(
    rows: int, cols: int, block: tuple[int, int], device: torch.device
) -> QuantizedTensor:
    values = torch.randn(rows, cols, dtype=torch.bfloat16, device=device)
    codes = values.mul_(160).clamp_(-448, 448).to(torch.float8_e4m3fn)
    shape = (math.ceil(rows / block[0]), math.ceil(cols / block[1]))
    return QuantizedTensor(codes, (torch.rand(shape, device=device) + 0.5) / 448, block)


def rotation(weight: QuantizedTensor) -> list[QuantizedTensor]:
    """Enough copies of the weight that each has left the GPU's cache before its next use."""
    copies = rotation_length(weight.codes.numel()) if weight.codes.is_cuda else 1
    return [
        QuantizedTensor(weight.codes.clone(), weight.scales.clone(), weight.block)
        for _ in range(copies)
    ]
