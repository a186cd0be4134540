"""How to quantise a model, and how its config says so."""

import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from torch import Tensor, nn

from octavo._arguments import check_choice, resolve_block
from octavo._int4.rounding import quantize_int4
from octavo._models.scheme import NUMBER_TYPES
from octavo._models.survey import holds_experts, is_conv1d, is_linear
from octavo._operands import INPUT_FORMATS, AnyWeight, InputFormat
from octavo._quantize import quantize
from octavo._regrid import BlockScaled
from octavo._weight import quantize_weight
from octavo.nn import QuantizedLinear
from octavo.nn._linear import linear_of

Format = Literal["fp8", "w4a8", "fp8-channel", "int8"]
Config = dict[str, Any]


@dataclass(frozen=True)
class Recipe:
    quantizer: Callable[[Tensor], AnyWeight]
    input_format: InputFormat | None
    entries: Callable[[list[str], list[str]], Config]
    """The config, from the classes that are quantised and the names of the layers that are not."""
    block: int | None = None
    """The side of its square blocks, if it has them."""
    makes_stacks: bool = True
    """Whether the quantiser takes a stack of experts, for a grouped kernel to multiply."""
    stores_stacks: bool = False
    """Whether other programs read experts that are stored stacked."""

    @staticmethod
    def of(
        format: Format,
        block: int | None,
        input_format: InputFormat | None,
        modules: Iterable[nn.Module],
    ) -> "Recipe":
        check_choice("format", format, FORMATS)
        check_choice("input_format", input_format, (*INPUT_FORMATS, None))
        side = _fitting_side(modules) if block is None else resolve_block((block, block), ())[0]
        recipe = _RECIPES[format](side, input_format)
        if block is not None and recipe.block is None:
            raise ValueError(f"block: expected None for {format}, got {block}")
        return recipe

    def linear(
        self, name: str, weight: Tensor, bias: Tensor | None = None, conv1d: bool = False
    ) -> QuantizedLinear:
        quantized = self._quantized(name, weight.mT if conv1d else weight)
        return linear_of(quantized, bias, self.input_format, conv1d)

    def stack(self, name: str, weight: Tensor) -> BlockScaled:
        quantized = self._quantized(name, weight)
        assert isinstance(quantized, BlockScaled)
        return quantized

    def config(self, model: nn.Module, quantized: Mapping[str, nn.Module]) -> Config:
        """The `quantization_config`, for a model that is not yet converted."""
        classes = {"Conv1D" if is_conv1d(each) else "Linear" for each in quantized.values()}
        layers = {
            name
            for name, each in model.named_modules()
            if is_linear(each) or holds_experts(name, each)
        }
        config = self.entries(sorted(classes), sorted(layers.difference(quantized)))
        if "Conv1D" in classes and config["quant_method"] == "compressed-tensors":
            warnings.warn(
                "transformers misreads Conv1D layers that are saved in this format, and may give "
                "no error; load such a checkpoint with octavo.from_pretrained",
                stacklevel=2,
            )
        return config

    def _quantized(self, name: str, weight: Tensor) -> AnyWeight:
        try:
            result = self.quantizer(weight)
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None
        if not result.scales.isfinite().all():
            raise ValueError(f"{name}: expected finite values, got NaN or infinity")
        return result


def _fitting_side(modules: Iterable[nn.Module]) -> int:
    """The largest block that divides every matrix, as transformers reads no other."""
    sides = {
        side for each in modules for p in each.parameters() if p.dim() > 1 for side in p.shape[-2:]
    }
    return next((size for size in (128, 64, 32) if all(side % size == 0 for side in sides)), 128)


def _fp8_in_blocks(side: int, input_format: InputFormat | None) -> Recipe:
    if input_format not in ("fp8", None):  # DeepSeek's config cannot leave the inputs unquantised.
        return _compressed_tensors("float", side, input_format)

    def entries(_: list[str], skipped: list[str]) -> Config:
        return {
            "quant_method": "fp8",
            "fmt": "e4m3",
            "activation_scheme": "dynamic",
            "weight_block_size": [side, side],
            "modules_to_not_convert": skipped,
        }

    return Recipe(partial(quantize, block=(side, side)), "fp8", entries, side, stores_stacks=True)


def _qserve(_: int, input_format: InputFormat | None) -> Recipe:
    def entries(_: list[str], skipped: list[str]) -> Config:
        config = {"quant_method": "qoq", "wbits": 4, "group_size": 128}
        inputs = {} if input_format in ("int8", None) else {"abits": 16}
        return config | inputs | {"modules_to_not_convert": skipped}

    return Recipe(quantize_int4, input_format, entries, makes_stacks=False)


def _by_channel(number_type: str, _: int, input_format: InputFormat | None) -> Recipe:
    return _compressed_tensors(number_type, None, input_format)


def _compressed_tensors(
    number_type: str, side: int | None, input_format: InputFormat | None
) -> Recipe:
    own, layout = NUMBER_TYPES[number_type], f"{number_type}-quantized"
    numbers = {"type": number_type, "num_bits": 8, "symmetric": True}
    scales: Config = {"strategy": "channel"}
    if side is not None:
        scales = {"strategy": "block", "block_structure": [side, side]}
    # No kernel mixes two 8-bit types, so any other `input_format` leaves the inputs as they are.
    by_token = numbers | {"strategy": "token", "dynamic": True}
    inputs = by_token if input_format in (own, None) else None

    def entries(classes: list[str], skipped: list[str]) -> Config:
        group = {"targets": classes, "weights": numbers | scales, "input_activations": inputs}
        return {
            "quant_method": "compressed-tensors",
            "format": layout,
            "quantization_status": "compressed",
            "config_groups": {"group_0": group | {"format": layout}},
            "ignore": skipped,
        }

    quantizer = partial(quantize_weight, format=own, group_size=side and (side, side))
    return Recipe(quantizer, input_format or own, entries, side)


# Each takes the side that a square block would have, and the `input_format` that was asked for.
_RECIPES: dict[Format, Callable[[int, InputFormat | None], Recipe]] = {
    "fp8": _fp8_in_blocks,
    "w4a8": _qserve,
    "fp8-channel": partial(_by_channel, "float"),
    "int8": partial(_by_channel, "int"),
}
FORMATS = tuple(_RECIPES)
