"""Small tensors that stand in for weights while transformers renames, joins and splits them.

transformers' conversions move whole rows of floats, and cannot move codes with their scales. So
they are given a *proxy*: one column that numbers a weight's rows. What comes out says which rows of
which weights make each result. A proxy that has become one row wide has been transposed.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from octavo._formats.matrix import Matrix, joined, rows_of, stacked, transposed, values
from octavo._int4.layout import GROUP, PACK
from octavo._int4.weight import STORED_NAMES, Int4Weight
from octavo._operands import InputFormat

_ROW_BITS = 32


Read = Callable[[int | None, torch.device], Matrix]
"""Gives an expert of a stack, or with `None` a matrix that is no stack."""


@dataclass(frozen=True, eq=False)
class Sheet:
    """One matrix that rows are taken from."""

    key: str
    read: Callable[[torch.device], Matrix]
    input_format: InputFormat | None
    is_quantized: bool


class Catalogue:
    def __init__(self) -> None:
        self._sheets: list[Sheet] = []
        # A fused matrix is asked for once for each of its parts.
        self._read = functools.lru_cache(1)(lambda sheet, device: sheet.read(device))

    def proxy_of(
        self,
        key: str,
        shape: Sequence[int],
        read: Read,
        input_format: InputFormat | None = None,
        is_quantized: bool = False,
    ) -> Tensor:
        first = len(self._sheets)
        for expert in range(shape[0]) if len(shape) > 2 else [None]:
            self._sheets.append(Sheet(key, partial(read, expert), input_format, is_quantized))
        sheets = torch.arange(first, len(self._sheets), device="cpu") << _ROW_BITS
        return (sheets[:, None] + torch.arange(shape[-2], device="cpu")).view(*shape[:-1], 1)

    def sheets(self, proxy: Tensor) -> list[Sheet]:
        numbers = (proxy.flatten() >> _ROW_BITS).unique_consecutive().tolist()
        return [self._sheets[number] for number in numbers]

    def matrix(
        self, proxy: Tensor, device: torch.device, shape: tuple[int, int] | None = None
    ) -> Matrix:
        """Parts that no one format holds give their values. QServe's padding is cut to `shape`."""
        if is_transposed(proxy):
            return transposed(self.matrix(proxy.mT, device, shape and shape[::-1]))
        numbers = proxy.flatten().cpu()
        owners, counts = (numbers >> _ROW_BITS).unique_consecutive(return_counts=True)
        parts = []
        for owner, run in zip(owners.tolist(), numbers.split(counts.tolist()), strict=True):
            whole = self._read(self._sheets[owner], device)
            part = rows_of(whole, run - (owner << _ROW_BITS))
            if isinstance(part, Int4Weight) and shape is not None:
                rows = shape[0] // len(owners) if part is whole else len(run)
                part = _unpadded(part, (rows, shape[1]))
            parts.append(part)
        if len({part.shape[1] for part in parts}) > 1:
            return parts[0]  # Its shape is then wrong, as the caller finds.
        matrix = joined(parts)
        return torch.cat([values(part) for part in parts]) if matrix is None else matrix

    def matrix_or_stack(self, proxy: Tensor, device: torch.device) -> Matrix:
        if proxy.dim() == 2:
            return self.matrix(proxy, device)
        experts = [self.matrix(each, device) for each in proxy]
        stack = stacked(experts)
        return torch.stack([values(each) for each in experts]) if stack is None else stack


def is_transposed(proxy: Tensor) -> bool:
    return proxy.shape[-1] > 1 and proxy.shape[-2] == 1


def _unpadded(weight: Int4Weight, shape: tuple[int, int]) -> Int4Weight:
    """As it was, unless it could be that shape's padded form."""
    padded = -(-shape[0] // PACK) * PACK, -(-shape[1] // GROUP) * GROUP // 2
    if weight.packed.shape != padded:
        return weight
    tensors = {part: getattr(weight, part) for part in STORED_NAMES}
    return Int4Weight(**tensors, shape=shape, check=False)
