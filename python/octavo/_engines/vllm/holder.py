"""How a weight is kept in one of vLLM's layers.

After an update vLLM processes each layer again, and its captured graphs then need the addresses to
have stayed. It sees to that for the layer's parameters, so every tensor is one.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from vllm.model_executor.utils import replace_parameter, retire_parameter

from octavo._four_bit.records import Repacked
from octavo._scales import column_major
from octavo._weight import CODE_TYPES, FourBitWeight, Weight

_ALIGNMENT = 16
_SCALES = "octavo_scales"


class Holder:
    """`codes` names vLLM's parameter. It wants some 8-bit ones to be transposed, as `[K, N]`."""

    def __init__(self, codes: str, prefix: str = "", is_transposed: bool = False) -> None:
        self.codes, self.scales, self.is_transposed = codes, prefix + _SCALES, is_transposed

    def hold(self, layer: Any, weight: Weight, spent: Sequence[str] = ()) -> None:
        """A 4-bit weight also takes the place of the `spent` parameters, which are left empty."""
        self.format, self.block = weight.format, weight.block
        if isinstance(weight, FourBitWeight):
            self._hold_four_bit(layer, weight.repacked, spent)
        else:
            self._hold_eight_bit(layer, weight)

    def weight(self, layer: Any) -> Weight:
        codes, scales = getattr(layer, self.codes), getattr(layer, self.scales)
        if self.format not in CODE_TYPES:
            return FourBitWeight.over(Repacked(self.layout, codes, scales, *[None] * 5))
        codes = codes.mT if self.is_transposed else codes
        return Weight(self.format, codes, scales, self.block, check=False)

    def _hold_eight_bit(self, layer: Any, weight: Weight) -> None:
        """vLLM's scales and the shape of its codes stay, because attention layers read them."""
        codes = weight.codes.mT if self.is_transposed else weight.codes
        if not codes.is_set_to(getattr(layer, self.codes)):
            replace_parameter(layer, self.codes, codes)
        # A kernel reads the scales of neighbouring channels together.
        replace_parameter(layer, self.scales, column_major(weight.scales, padding=1))

    def _hold_four_bit(self, layer: Any, repacked: Repacked, spent: Sequence[str]) -> None:
        """An update is loaded into the memory of the codes and the spent parameters.

        So it cannot be freed. They lie end to end in the buffer that has the records, and nothing
        is held twice.
        """
        records, codes = repacked.records, getattr(layer, self.codes)
        sizes = [getattr(layer, name).nbytes for name in (self.codes, *spent)]
        *starts, end = accumulate(size + -size % _ALIGNMENT for size in sizes)
        size, storage = max(records.nbytes, end), codes.untyped_storage()
        is_update = hasattr(layer, self.scales) and storage.nbytes() == size
        buffer = records.new_empty(0).set_(storage) if is_update else records.new_empty(size)
        codes.data = buffer[: records.nbytes].view_as(records).copy_(records)
        for name, start in zip(spent, starts, strict=True):
            parameter = getattr(layer, name)
            parameter.data = buffer[start:start].view(parameter.dtype)
            retire_parameter(layer, name)
        replace_parameter(layer, self.scales, repacked.channel_scales)
        self.layout = repacked.layout


def held_layers(module: torch.nn.Module) -> list[Any]:
    """Those whose loaded weights Octavo holds."""
    return [
        each
        for each in module.modules()
        if any(name.endswith(_SCALES) for name, _ in each.named_parameters(recurse=False))
    ]
