"""DeepSeek's block FP8 and the families that grew from it, some of which have 4-bit experts."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from octavo._formats.files import TensorFiles
from octavo._formats.scheme import PER_CHANNEL, PER_TENSOR, Block, Scheme
from octavo._formats.settings import Settings
from octavo._formats.source import (
    FP8,
    Source,
    e2m1_source,
    eight_bit,
    fitting_block,
    four_bit,
    fp8_source,
    scaled_keys,
)
from octavo._four_bit.stored import BYTES, Stored
from octavo._regrid import BlockScaled

METHODS = ("fp8", "mxfp8", "fbgemm_fp8", "w4afp8")
_SIGNS = 0x88  # What takes two's-complement nibbles to offset ones.


def sources(settings: Settings, files: TensorFiles) -> Iterator[Source]:
    method = settings.choice("quant_method", *METHODS)
    settings.choice("fmt", "e4m3", "float8_e4m3fn", None)
    blocks = _blocks(settings)
    for key, scales in scaled_keys(files):
        if files.entries[key].dtype not in BYTES:
            yield fp8_source(files, key, scales, blocks, "fp8")
        elif method == "w4afp8":
            yield _signed_int4(files, key, scales, settings.group_size("group_size", 128))
        else:
            yield e2m1_source(files, key, scales, f"{scales}_2", "fp8")


def _blocks(settings: Settings) -> list[Block]:
    if settings.content.get("quant_method") == "mxfp8":
        return [(1, 32)]
    if settings.has("weight_block_size"):
        return [settings.block("weight_block_size")]
    return [(128, 128), PER_TENSOR, PER_CHANNEL]


def _signed_int4(files: TensorFiles, key: str, scales: str, group_size: int | None) -> Source:
    *rows, width = files.expect_matrix(key, BYTES).shape
    keys, shape = {"codes": key, "scales": scales}, (*rows, 2 * width)

    def read(device: torch.device) -> Stored:
        codes = files.read(key, device).view(torch.uint8) ^ _SIGNS
        tensors = {"codes": codes, "scales": files.read(scales, device)}
        return four_bit(files, keys, "int4", group_size, shape, **tensors)

    return Source(key, (key, scales), shape, read, "fp8", is_packed=True)


def gathered(settings: Settings, files: TensorFiles, keys: Sequence[str], scales: str) -> Source:
    """For scales whose codes have another name, or are split in order among a stack's experts."""
    first, name = files.expect_matrix(keys[0], [FP8]).shape, scales.removesuffix("_scale_inv")
    for key in keys:
        files.expect(key, [FP8], first)
    shape, grid = first, files.expect(scales).shape
    if len(first) < len(grid):
        if len(keys) % grid[0]:
            raise files.refusal(
                scales, f"codes for each of its {grid[0]} experts, but some are missing"
            )
        shape = (grid[0], first[0] * len(keys) // grid[0], first[1])
    _, block = fitting_block(files, scales, shape, _blocks(settings))

    def read(device: torch.device) -> BlockScaled:
        codes = torch.cat([files.read(key, device) for key in keys]).view(shape)
        return eight_bit(files, keys[0], codes, scales, block)

    return Source(name, (*keys, scales), shape, read, "fp8")


def describes(scheme: Scheme) -> bool:
    """Its config has no way to leave the inputs unquantised."""
    rows, cols = scheme.block
    is_blocked = rows is not None and cols is not None and (rows > 1 or cols == 1)
    return scheme.format == "fp8" and scheme.input_format == "fp8" and is_blocked


def has_even_blocks(size: int, side: int | None) -> bool:
    """transformers takes a block's side to be the matrix's size over its count of scales."""
    return side is None or size <= side or size % side == 0


def config(scheme: Scheme, unquantized: Sequence[str]) -> dict[str, Any]:
    return {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": list(scheme.block),
        "modules_to_not_convert": list(unquantized),
    }


def tensors(key: str, weight: BlockScaled) -> dict[str, Tensor]:
    return {key: weight.codes, f"{key}_scale_inv": weight.scales}
