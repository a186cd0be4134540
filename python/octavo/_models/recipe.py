"""How to quantise a model, and how its config says so."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

from torch import Tensor, nn

from octavo._arguments import check_choice, resolve_block
from octavo._int4.rounding import quantize_int4
from octavo._int4.weight import Int4Weight
from octavo._models.survey import holds_experts, is_linear
from octavo._quantize import QuantizedTensor, quantize

Format = Literal["fp8", "w4a8"]
FORMATS = ("fp8", "w4a8")


@dataclass(frozen=True)
class Recipe:
    format: Format
    block: int
    """The side of FP8's square blocks."""

    @staticmethod
    def of(format: Format, block: int | None, modules: Iterable[nn.Module]) -> "Recipe":
        """By default the largest block that divides every matrix: transformers reads no other."""
        check_choice("format", format, FORMATS)
        if block is not None:
            if format != "fp8":
                raise ValueError(f"block: expected None for {format}, got {block}")
            return Recipe(format, resolve_block((block, block), ())[0])
        sides = {
            side
            for each in modules
            for p in each.parameters()
            if p.dim() > 1
            for side in p.shape[-2:]
        }
        fitting = (size for size in (128, 64, 32) if all(side % size == 0 for side in sides))
        return Recipe(format, next(fitting, 128))

    def fp8(self, name: str, weight: Tensor) -> QuantizedTensor:
        result = quantize(weight, (self.block, self.block))
        if not result.scales.isfinite().all():
            raise ValueError(f"{name}: expected finite values, got NaN or infinity")
        return result

    def matrix(self, name: str, weight: Tensor) -> QuantizedTensor | Int4Weight:
        if self.format == "fp8":
            return self.fp8(name, weight)
        try:
            return quantize_int4(weight)
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None

    def config(self, model: nn.Module, quantized: Iterable[str]) -> dict[str, Any]:
        """The `quantization_config`, for a model that is not yet converted."""
        layers = {
            name
            for name, each in model.named_modules()
            if is_linear(each) or holds_experts(name, each)
        }
        entries: dict[str, Any] = {"quant_method": "qoq", "wbits": 4, "group_size": 128}
        if self.format == "fp8":
            entries = {
                "quant_method": "fp8",
                "fmt": "e4m3",
                "activation_scheme": "dynamic",
                "weight_block_size": [self.block, self.block],
            }
        return entries | {"modules_to_not_convert": sorted(layers.difference(quantized))}
