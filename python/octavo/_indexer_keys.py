"""The indexer's two kinds of keys, as its operators take them."""

import math
from typing import NamedTuple

from torch import Tensor

from octavo._arguments import check_tensors, tensor_pair
from octavo._quantize import QuantizedTensor

Keys = tuple[Tensor, Tensor] | QuantizedTensor


class Operands(NamedTuple):
    q: Tensor
    weights: Tensor
    keys: Tensor
    scales: Tensor | None
    first: Tensor  # The starts of ragged keys, or the block table of paged ones.
    ends: Tensor

    @property
    def rows(self) -> int:
        return math.prod(self.q.shape[:-2])


def key_pair(name: str, keys: Keys) -> tuple[Tensor, Tensor]:
    if isinstance(keys, QuantizedTensor):
        return keys.codes, keys.scales
    return tensor_pair(name, keys)


def ragged(q: Tensor, keys: Keys, weights: Tensor, starts: Tensor, ends: Tensor) -> Operands:
    check_tensors(q=q, weights=weights, starts=starts, ends=ends)
    return Operands(q, weights, *key_pair("keys", keys), starts, ends)


def paged(
    q: Tensor, cache: Tensor, weights: Tensor, lengths: Tensor, block_table: Tensor
) -> Operands:
    check_tensors(q=q, cache=cache, weights=weights, lengths=lengths, block_table=block_table)
    return Operands(q, weights, cache, None, block_table, lengths)
