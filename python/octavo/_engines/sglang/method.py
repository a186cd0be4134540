"""Octavo's linear method, and how it keeps a weight in one of SGLang's layers.

Captured graphs need the weight's addresses to outlast an update. So an update is loaded into the
memory of the repacked weight, and is then repacked into that memory again.
"""

import math
from typing import Any

import torch
from sglang.srt.layers.quantization.base_config import LinearMethodBase
from sglang.srt.runtime_context import get_exec
from torch import Tensor

from octavo._engines.sglang.layouts import Layout
from octavo._matmul import linear
from octavo._scales import column_major
from octavo._weight import FourBitWeight, Weight

_ALIGNMENT = 16


class OctavoLinearMethod(LinearMethodBase):  # type: ignore[misc]
    """Each layer has one of its own."""

    weight: Weight
    is_dummy = False

    def __init__(self, layer: Any, layout: Layout) -> None:
        self.quant_config = layer.quant_method.quant_config  # The loaders read its blocks.
        self.layout, self.is_repacked = layout, False
        self.batch_invariant = bool(get_exec().deterministic.enable_deterministic_inference)
        self.shapes_and_types = {
            name: (getattr(layer, name).shape, getattr(layer, name).dtype) for name in layout.spent
        }

    @staticmethod
    def take(layer: Any, layout: Layout) -> None:
        layer.quant_method, layer.scheme = OctavoLinearMethod(layer, layout), None
        layer._weight_export_error = "Octavo holds these weights in a layout that nothing can load."
        if layout.scales == "weight_scale_inv":
            # SGLang's Llama seeks these scales under another name, and skips them if it finds none.
            scales = layer.weight_scale_inv
            layer.weight_scale = type(scales)(
                data=scales.data, input_dim=1, output_dim=0, weight_loader=scales.weight_loader
            )

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return self.apply_into(layer, x, None, bias)

    def apply_into(
        self, layer: Any, x: Tensor, output: Tensor | None, bias: Tensor | None = None
    ) -> Tensor:
        return linear(
            x, self.weight, bias, out=output,
            batch_invariant=self.batch_invariant, input_format=self.layout.input_format,
        )  # fmt: skip

    def process_weights_after_loading(self, layer: Any) -> None:
        if self.is_repacked:
            return
        if hasattr(self, "weight"):
            self._update(self.layout.read(layer))
        else:
            if self.is_dummy:
                self.layout.tame(layer)
            self.weight = _laid_out(self.layout.read(layer))
        for name in self.layout.spent:
            # They are flat, so that a load which comes unannounced fails and changes nothing.
            getattr(layer, name).data = self._bytes()[: None if name == self.layout.codes else 0]
            self.is_repacked = True

    def restore_weights_before_loading(self, layer: Any) -> None:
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


def is_taken(layer: Any) -> bool:
    return isinstance(getattr(layer, "quant_method", None), OctavoLinearMethod)


def _laid_out(weight: Weight) -> Weight:
    if isinstance(weight, FourBitWeight):
        return weight
    # A kernel reads the scales of neighbouring channels together.
    scales = column_major(weight.scales, padding=1)
    return Weight(weight.format, weight.codes.contiguous(), scales, weight.block)
