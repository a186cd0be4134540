"""QServe's order of bytes, as permutations of axes. docs/w4a8.md gives it as a formula."""

from collections.abc import Iterator

import torch
from torch import Tensor

PACK = 32
GROUP = 128
MAX_COLS = 131_071

# A channel is (pack, nibble, lower row, row), and k is (pack, half, lane, byte). Those are axes 0
# to 7. After the nibble, bytes go by channel pack, k pack, row, lane, half, lower row and byte.
_TO_BYTES = (1, 0, 4, 3, 6, 5, 2, 7)


def interleave(codes: Tensor) -> Tensor:
    """uint8 `[N, K]`, padded, to int8 `[N, K / 2]`."""
    n, k = codes.shape
    low, high = codes.reshape(n // PACK, 2, 2, 8, k // PACK, 2, 4, 4).permute(_TO_BYTES)
    pairs: Tensor = low | high << 4
    return pairs.reshape(n, k // 2).view(torch.int8)


def deinterleave(packed: Tensor) -> Tensor:
    n, k = packed.shape[0], 2 * packed.shape[1]
    pairs = packed.view(torch.uint8).reshape(n // PACK, k // PACK, 8, 4, 2, 2, 4)
    return torch.stack([pairs & 15, pairs >> 4]).movedim(tuple(range(8)), _TO_BYTES).reshape(n, k)


def interleave_groups(values: Tensor) -> Tensor:
    """`[N, groups]` to `[groups, N]`, with each lane's four channels side by side."""
    n, groups = values.shape
    return (
        values.reshape(n // PACK, 4, 8, groups).permute(3, 0, 2, 1).reshape(groups, n).contiguous()
    )


def deinterleave_groups(values: Tensor) -> Tensor:
    groups, n = values.shape
    return values.reshape(groups, n // PACK, 8, 4).permute(1, 3, 2, 0).reshape(n, groups)


def bands(n: int, k: int) -> Iterator[slice]:
    """Whole packs of channels, few enough that temporaries stay small. There is always one."""
    height = max((1 << 23) // max(k, 1) // PACK, 1) * PACK
    return (slice(first, first + height) for first in range(0, max(n, 1), height))
