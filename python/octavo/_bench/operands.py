"""Random operands. Large matmuls are limited by power, so zeros would flatter them."""

import copy
import math
from typing import TypeVar

import torch
from torch import Tensor

import octavo
from octavo import Int4Weight, Int8Rows
from octavo._bench.timing import ROTATION_BYTES, rotation_length
from octavo._quantize import QuantizedTensor

Weight = TypeVar("Weight", bound=QuantizedTensor | Int4Weight | Tensor)


def random_quantized(
    rows: int, cols: int, block: tuple[int, int], device: torch.device
) -> QuantizedTensor:
    values = torch.randn(rows, cols, dtype=torch.bfloat16, device=device)
    codes = values.mul_(160).clamp_(-448, 448).to(torch.float8_e4m3fn)
    shape = (math.ceil(rows / block[0]), math.ceil(cols / block[1]))
    return QuantizedTensor(codes, (torch.rand(shape, device=device) + 0.5) / 448, block)


def random_experts(experts: int, n: int, k: int, device: torch.device) -> QuantizedTensor:
    """`n` is a multiple of 128."""
    tall = random_quantized(experts * n, k, (128, 128), device)
    codes, scales = (part.unflatten(0, (experts, -1)) for part in (tall.codes, tall.scales))
    return QuantizedTensor(codes, scales, tall.block)


def random_w4a8(m: int, n: int, k: int, device: torch.device) -> tuple[Int8Rows, Int4Weight]:
    """Normal values, quantised as a model's would be."""
    a = octavo.quantize_int8(torch.randn(m, k, device=device), scale_dtype=torch.float16)
    return a, octavo.quantize_int4(torch.randn(n, k, device=device) * 0.02, search=False)


def values(x: QuantizedTensor, expert: int | None = None) -> Tensor:
    """In fp32, and without Octavo's help."""
    codes, scales = (x.codes, x.scales) if expert is None else (x.codes[expert], x.scales[expert])
    scales = scales.repeat_interleave(x.block[0], 0).repeat_interleave(x.block[1], 1)
    return codes.float() * scales[: codes.shape[0], : codes.shape[1]]


def fp8_formula(x: Tensor, block: int = 128) -> tuple[Tensor, Tensor]:
    blocks = x.float().unflatten(1, (-1, block))
    scales = blocks.abs().amax(2).clamp_min(1e-4) * (1 / 448)
    codes = (blocks / scales[..., None]).clamp(-448, 448).to(torch.float8_e4m3fn)
    return codes.flatten(1), scales


def rotation(weight: Weight, total: int | None = None) -> list[Weight]:
    """Copies of the weight that fill `total` bytes, so that each leaves the cache between uses.

    The default suits a GPU. Off one, it makes a single copy.
    """
    parts = [weight] if isinstance(weight, Tensor) else vars(weight).values()
    size = sum(part.nbytes for part in parts if isinstance(part, Tensor))
    rotates = total is not None or weight.device.type == "cuda"
    copies = rotation_length(size, total or ROTATION_BYTES) if rotates else 1
    return [copy.deepcopy(weight) for _ in range(copies)]
