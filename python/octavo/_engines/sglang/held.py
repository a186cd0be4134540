"""How a weight is kept in one of SGLang's layers.

Captured graphs need the weight's addresses to outlast an update. So an update is loaded into the
memory of the repacked weight, and is then repacked into that memory again.
"""

import math
from typing import Any

import torch
from torch import Tensor

from octavo._engines.layouts import Layout
from octavo._scales import column_major
from octavo._weight import FourBitWeight, Weight

_ALIGNMENT = 16
_NOT_LOADED = torch.finfo(torch.float32).min  # What SGLang fills FP8's scales with.


class Held:
    weight: Weight

    def __init__(self, layer: Any, layout: Layout) -> None:
        self.layout, self.is_repacked = layout, False
        self.shapes_and_types = {
            name: (getattr(layer, name).shape, getattr(layer, name).dtype) for name in layout.spent
        }

    def repack(self, layer: Any, is_dummy: bool) -> None:
        if self.is_repacked:
            return
        if hasattr(self, "weight"):
            self._update(self._read(layer))
        else:
            if is_dummy:
                self.layout.tame(layer)
            self.weight = _laid_out(self._read(layer))
        for name in self.layout.spent:
            # They are flat, so that a load which comes unannounced fails and changes nothing.
            getattr(layer, name).data = self._bytes()[: None if name == self.layout.codes else 0]
            self.is_repacked = True

    def restore(self, layer: Any) -> None:
        """The parameters get their values back, as an update may leave some of them out."""
        if not self.is_repacked:
            return
        values, free = self.layout.unpack(self.weight), self._bytes()
        for name, (shape, dtype) in self.shapes_and_types.items():
            size = math.prod(shape) * dtype.itemsize
            memory = free[:size] if size <= len(free) else free.new_empty(size)
            getattr(layer, name).data = memory.view(dtype).view(shape)
            free = free[size + -size % _ALIGNMENT :]
            if name in values:
                getattr(layer, name).data.copy_(values[name])
        self.is_repacked = False

    def _read(self, layer: Any) -> Weight:
        scales = getattr(layer, name := self.layout.scales).data
        if scales.dtype == torch.float32 and (scales == _NOT_LOADED).any():
            raise ValueError(f"{name}: expected scales, but SGLang did not load them all")
        return self.layout.read(layer)

    def _update(self, weight: Weight) -> None:
        if isinstance(self.weight, FourBitWeight) and isinstance(weight, FourBitWeight):
            if not self.weight.repacked.is_like(weight.repacked):
                raise ValueError(
                    f"{self.layout.codes}: expected an update that has act-order if, and only if, "
                    "the first weights had it"
                )
            self.weight = FourBitWeight.over(self.weight.repacked.copy_(weight.repacked))
        else:
            self.weight.codes.copy_(weight.codes)
            self.weight.scales.copy_(weight.scales)

    def _bytes(self) -> Tensor:
        weight = self.weight
        bulk = weight.repacked.records if isinstance(weight, FourBitWeight) else weight.codes
        return bulk.view(-1).view(torch.uint8)


def _laid_out(weight: Weight) -> Weight:
    if isinstance(weight, FourBitWeight):
        return weight
    # A kernel reads the scales of neighbouring channels together.
    scales = column_major(weight.scales, padding=1)
    return Weight(weight.format, weight.codes.contiguous(), scales, weight.block)
