"""Integer codes that are packed into int32 words, the first in the lowest bits."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from octavo._arguments import resolve_block
from octavo._formats.files import TensorFiles
from octavo._formats.matrix import Quantized
from octavo._formats.source import block_scaled, four_bit
from octavo._four_bit.stored import join_nibbles, split_nibbles

WIDTHS = (4, 8)
BYTE_ZERO = 128


def words_for(count: int, bits: int) -> int:
    return -(-count * bits // 32)


def as_bytes(words: Tensor, count: int, bits: int) -> Tensor:
    """The bytes that hold `count` codes along the last axis."""
    return (
        words.flatten().view(torch.uint8).view(*words.shape[:-1], -1)[..., : -(-count * bits // 8)]
    )


def unpacked(words: Tensor, count: int, bits: int) -> Tensor:
    """A byte for each code."""
    packed = as_bytes(words, count, bits)
    return split_nibbles(packed, count) if bits == 4 else packed


def as_words(packed: Tensor) -> Tensor:
    whole = pad(packed, (0, -packed.shape[-1] % 4))
    return whole.flatten().view(torch.int32).view(*packed.shape[:-1], -1)


def packed_nibbles(codes: Tensor) -> Tensor:
    return as_words(join_nibbles(codes))


def offset_integers(
    files: TensorFiles,
    keys: Mapping[str, str],
    bits: int,
    group_size: int | None,
    shape: Sequence[int],
    **tensors: Any,
) -> Quantized:
    """As `four_bit`, for unsigned codes of either width."""
    if bits == 4:
        return four_bit(files, keys, "int4", group_size, shape, **tensors)
    block, zeros, g_idx = (
        resolve_block(group_size, shape),
        tensors.get("zeros"),
        tensors.get("g_idx"),
    )
    if zeros is not None and (zeros != BYTE_ZERO).any():
        raise files.refusal(keys["zeros"], "symmetric 8-bit weights, as only INT4 takes zeros")
    if g_idx is not None and (g_idx.cpu() != torch.arange(shape[-1]) // block[1]).any():
        raise files.refusal(keys["g_idx"], "8-bit groups in order, as only INT4 takes act-order")
    codes = (tensors["codes"] ^ BYTE_ZERO).view(torch.int8)
    scales = tensors["scales"].contiguous()
    return block_scaled(files, keys["codes"], codes, keys["scales"], scales, block)
