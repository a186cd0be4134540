"""Random operands. Large matmuls are limited by power, so zeros would flatter them."""

import copy
import math
from functools import lru_cache
from typing import TypeVar, cast

import torch
from torch import Tensor

import octavo
from octavo import Int8Rows
from octavo._bench.schemes import Scheme
from octavo._bench.stored import random_stored
from octavo._bench.timing import ROTATION_BYTES, rotation_length
from octavo._four_bit.records import Repacked
from octavo._operands import AnyWeight
from octavo._quantize import QuantizedTensor
from octavo._weight import FourBitWeight

Rotated = TypeVar("Rotated", bound=AnyWeight | Tensor)

DEVIATION = 160  # Of FP8 codes, whose largest is 448.


def random_quantized(
    rows: int, cols: int, block: tuple[int, int], device: torch.device
) -> QuantizedTensor:
    values = torch.randn(rows, cols, dtype=torch.bfloat16, device=device)
    codes = values.mul_(DEVIATION).clamp_(-448, 448).to(torch.float8_e4m3fn)
    shape = (math.ceil(rows / block[0]), math.ceil(cols / block[1]))
    return QuantizedTensor(codes, (torch.rand(shape, device=device) + 0.5) / 448, block)


@lru_cache(maxsize=2)
def random_experts(experts: int, n: int, k: int, device: torch.device) -> QuantizedTensor:
    """`n` is a multiple of 128. The last two stacks are kept, to serve other token counts."""
    tall = random_quantized(experts * n, k, (128, 128), device)
    codes, scales = (part.unflatten(0, (experts, -1)) for part in (tall.codes, tall.scales))
    return QuantizedTensor(codes, scales, tall.block)


@lru_cache(maxsize=2)
def random_weights(scheme: Scheme, n: int, k: int, device: torch.device) -> list[AnyWeight]:
    """The `rotation` of one weight. The last two are kept, to serve a layer's other row counts."""
    if scheme.is_four_bit:
        return rotation(random_stored(scheme, n, k, device).weight())
    rows, cols = scheme.block(k)
    weight = torch.randn(n, k, dtype=torch.bfloat16, device=device)
    weight.clamp_(-448 / DEVIATION, 448 / DEVIATION)
    # Each block gets a scale of its own, so that a kernel which takes the wrong one is caught.
    weight.mul_(_steps(n, rows, device)[:, None] * 0.02).mul_(_steps(k, cols, device))
    if scheme.weights == "qserve":
        return rotation(octavo.quantize_int4(weight, scheme.block_cols, search=False))
    return rotation(octavo.quantize_weight(weight, scheme.weights, group_size=(rows, cols)))


@lru_cache(maxsize=1)
def weight_values(scheme: Scheme, n: int, k: int, device: torch.device) -> Tensor:
    """Those of `random_weights`, in fp32."""
    return octavo.dequantize(random_weights(scheme, n, k, device)[0])


@lru_cache(maxsize=1)
def bf16_weights(scheme: Scheme, n: int, k: int, device: torch.device) -> list[Tensor]:
    """The same as `random_weights`, dequantised."""
    return rotation(weight_values(scheme, n, k, device).bfloat16())


def _steps(length: int, run: int, device: torch.device) -> Tensor:
    """Random factors near 1, each repeated `run` times."""
    factors = torch.rand(math.ceil(length / run), dtype=torch.bfloat16, device=device) + 0.5
    return factors.repeat_interleave(run)[:length]


def quantized_inputs(x: Tensor, scheme: Scheme) -> QuantizedTensor | Int8Rows:
    """What `linear` would multiply, for a scheme that quantises its inputs."""
    if scheme.inputs == "int8":
        return octavo.quantize_int8(x, sums=True)
    return octavo.quantize(x, None if scheme.is_four_bit else scheme.block_cols)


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


def rotation(weight: Rotated, total: int | None = None) -> list[Rotated]:
    """Copies of the weight that fill `total` bytes, so that each leaves the cache between uses.

    The default suits a GPU. Off one, it makes a single copy.
    """
    held = weight.repacked if isinstance(weight, FourBitWeight) else weight
    parts = [held] if isinstance(held, Tensor) else vars(held).values()
    size = sum(part.nbytes for part in parts if isinstance(part, Tensor))
    rotates = total is not None or weight.device.type == "cuda"
    copies = rotation_length(size, total or ROTATION_BYTES) if rotates else 1
    if isinstance(held, Repacked):  # A copy of the whole weight would unpack and repack it.
        return [cast("Rotated", FourBitWeight.over(copy.deepcopy(held))) for _ in range(copies)]
    return [copy.deepcopy(weight) for _ in range(copies)]
