"""What every family's reader gives: a quantised weight that has been found, but not yet read."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from octavo._arguments import resolve_block
from octavo._formats.files import TensorFiles
from octavo._formats.matrix import Matrix
from octavo._formats.scheme import Block
from octavo._four_bit.checks import checked
from octavo._four_bit.stored import BYTES, SYMMETRIC_ZERO, Stored
from octavo._operands import InputFormat
from octavo._quantize import QuantizedTensor
from octavo._regrid import BlockScaled
from octavo._scales import as_floats, scales_shape
from octavo._weight import SCALE_TYPES, Weight

FP8 = torch.float8_e4m3fn
_FP8_NAN = 0x7F
_SCALE_SUFFIXES = ("_scale_inv", "_scale", "_weight_scale")
_SCALE_SIBLINGS = ("scale", "qscale_weight")  # DeepSeek-V4's and Mistral's.


@dataclass(frozen=True)
class Source:
    name: str
    """The key that the weight would have if it were not quantised."""
    keys: tuple[str, ...]
    """The tensors that it is read from. The first has its codes."""
    shape: tuple[int, ...]
    read: Callable[[torch.device], Matrix]
    input_format: InputFormat | None = None
    is_packed: bool = False
    """If so it is `[N, K]`, even where the unquantised weight is `[K, N]`."""


def sibling(key: str, name: str) -> str:
    return f"{key.rpartition('.')[0]}.{name}"


def scaled_keys(files: TensorFiles) -> Iterator[tuple[str, str]]:
    """Each tensor that has scales under one of their usual names, with that name."""
    for key, entry in files.entries.items():
        if not key.endswith(("weight", "_proj")) and entry.dtype.itemsize > 1:
            continue
        names = [key + suffix for suffix in _SCALE_SUFFIXES]
        if key.endswith(".weight") and entry.dtype.itemsize == 1:
            names += [sibling(key, name) for name in _SCALE_SIBLINGS]
        if scales := next((name for name in names if name in files.entries), None):
            yield key, scales


def fitting_block(
    files: TensorFiles, scales: str, shape: Sequence[int], blocks: Sequence[Block]
) -> tuple[int, tuple[int, int]]:
    """The place of the first block that the scales fit, and its size. Edge blocks may be short."""
    got = list(files.expect(scales).shape)
    grids = [scales_shape(shape, resolve_block(block, shape)) for block in blocks]
    for place, grid in enumerate(grids):
        # Writers drop axes of length 1 or add them, and may give a whole stack one scale.
        is_lean = len(got) != len(grid) and _squeezed(got) == _squeezed(grid)
        if got == grid or is_lean or math.prod(got) == math.prod(grid[-2:]) == 1:
            return place, resolve_block(blocks[place], shape)
    expected = " or ".join(dict.fromkeys(map(str, grids)))
    raise files.refusal(scales, f"shape {expected}, got {got}")


def fp8_source(
    files: TensorFiles, key: str, scales: str, blocks: Sequence[Block], inputs: InputFormat
) -> Source:
    shape = files.expect_matrix(key, [FP8]).shape
    _, block = fitting_block(files, scales, shape, with_transposes(blocks))

    def read(device: torch.device) -> BlockScaled:
        return eight_bit(files, key, files.read(key, device), scales, block)

    return Source(key, (key, scales), shape, read, inputs)


def with_transposes(blocks: Sequence[Block]) -> list[Block]:
    """The channels of a weight that is stored `[K, N]` are its columns."""
    return [*blocks, *(block[::-1] for block in blocks)]


def e2m1_source(
    files: TensorFiles, key: str, scales: str, global_scale: str, inputs: InputFormat
) -> Source:
    """MXFP4 or NVFP4, as the scales' type says. Only NVFP4 has the global scale."""
    *rows, width = files.expect_matrix(key, BYTES).shape
    keys, format = {"codes": key, "scales": scales}, "mxfp4"
    if files.expect(scales).dtype == FP8:
        files.expect(global_scale)
        keys, format = keys | {"global_scale": global_scale}, "nvfp4"

    def read(device: torch.device) -> Stored:
        tensors = {part: files.read(name, device) for part, name in keys.items()}
        return four_bit(files, keys, format, None, (*rows, 2 * width), **tensors)

    return Source(key, tuple(keys.values()), (*rows, 2 * width), read, inputs, is_packed=True)


def eight_bit(
    files: TensorFiles, key: str, codes: Tensor, scales_key: str, block: tuple[int, int]
) -> BlockScaled:
    files.expect(scales_key, (*SCALE_TYPES, torch.uint8))
    return block_scaled(files, key, codes, scales_key, files.read(scales_key, codes.device), block)


def block_scaled(
    files: TensorFiles,
    key: str,
    codes: Tensor,
    scales_key: str,
    scales: Tensor,
    block: tuple[int, int],
) -> BlockScaled:
    scales = as_floats(scales).float()
    _check_finite(files, scales_key, scales)
    grid = scales_shape(codes.shape, block)
    scales = (scales.flatten().repeat(math.prod(grid)) if scales.numel() == 1 else scales).view(
        grid
    )
    if codes.dtype != FP8:
        return Weight("int8", codes, scales, block)
    bits = codes.view(torch.uint8)
    if codes.numel() and (bits.max() == 0x80 | _FP8_NAN or bits.view(torch.int8).max() == _FP8_NAN):
        raise files.refusal(key, "finite codes, got NaN")
    # Callers rely on FP8 checkpoints giving `Fp8Linear` and `Fp8Experts`, which hold this type.
    return QuantizedTensor(codes, scales, block)


def four_bit(
    files: TensorFiles,
    keys: Mapping[str, str],
    format: str,
    group_size: int | None,
    shape: Sequence[int],
    **tensors: Any,
) -> Stored:
    """`keys` and `tensors` go by the names of `Weight`'s arguments."""
    parts: dict[str, Any] = dict.fromkeys(("zeros", "global_scale", "g_idx")) | tensors
    try:
        weight = checked(format, block=group_size, shape=shape, **parts)
    except ValueError as error:
        part, _, expected = str(error).partition(": expected ")
        raise files.refusal(keys.get(part, keys["codes"]), expected) from None
    for part in ("scales", "global_scale"):
        if (x := getattr(weight, part)) is not None and x.element_size() > 1:
            _check_finite(files, keys[part], x)
    # The kernels are quicker with neither, and GPTQ always stores both.
    if weight.zeros is not None and (weight.zeros == SYMMETRIC_ZERO).all():
        weight = replace(weight, zeros=None)
    return replace(weight, g_idx=None) if weight.has_groups_in_order() else weight


def _check_finite(files: TensorFiles, key: str, scales: Tensor) -> None:
    if not scales.isfinite().all():
        raise files.refusal(key, "finite scales, got NaN or infinity")


def _squeezed(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size != 1]
