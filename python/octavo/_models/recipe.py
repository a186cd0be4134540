"""Which of a model's modules to quantise, and how."""

import functools
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from torch import Tensor, nn

from octavo._arguments import FLOATS, check_choice, resolve_block
from octavo._formats import fp8
from octavo._formats.matrix import Quantized
from octavo._formats.scheme import PER_CHANNEL, Block, Scheme
from octavo._formats.writing import used_inputs
from octavo._four_bit import rounding
from octavo._four_bit.stored import FORMATS as FOUR_BIT_FORMATS
from octavo._int4.rounding import quantize_int4
from octavo._models import survey
from octavo._models.slots import slots_of
from octavo._operands import INPUT_FORMATS, InputFormat
from octavo._quantize import quantize
from octavo._weight import quantize_weight

Format = Literal["fp8", "w4a8", "fp8-channel", "int8", "int4", "mxfp4", "nvfp4"]
# The weights of each, and their block. FP8's square one depends on the model.
_FORMATS: dict[Format, tuple[str, Block]] = {
    "fp8": ("fp8", (128, 128)),
    "w4a8": ("qserve", (1, 128)),
    "fp8-channel": ("fp8", PER_CHANNEL),
    "int8": ("int8", PER_CHANNEL),
    "int4": ("int4", (1, 32)),
    "mxfp4": ("mxfp4", (1, 32)),
    "nvfp4": ("nvfp4", (1, 16)),
}
FORMATS = tuple(_FORMATS)
_SIDES = (128, 64, 32)


@dataclass(frozen=True)
class Recipe:
    modules: dict[str, nn.Module]
    format: str
    block: Block
    input_format: InputFormat | None

    @staticmethod
    def of(
        model: nn.Module,
        format: Format,
        skip: Sequence[str] = (),
        side: int | None = None,
        input_format: InputFormat | None = None,
    ) -> "Recipe":
        check_choice("format", format, FORMATS)
        check_choice("input_format", input_format, (*INPUT_FORMATS, None))
        modules, (weights, block) = survey.worth_quantizing(model, skip), _FORMATS[format]
        if format == "fp8":
            side = _fitting_side(modules) if side is None else side
            block = resolve_block((side, side), ())
        elif side is not None:
            raise ValueError(f"block: expected None for {format}, got {side}")
        if format in FOUR_BIT_FORMATS:
            modules = _in_whole_groups(modules, block[1] or 1)
        if not modules:
            raise ValueError("model: expected layers to quantise inside it, but found none")
        return Recipe(modules, weights, block, input_format)

    def scheme(self, module: nn.Module) -> Scheme:
        """transformers reads no zeros for experts."""
        is_stack = survey.is_experts(module)
        inputs = used_inputs(self.format, self.input_format, is_stack)
        return Scheme(self.format, self.block, inputs, self.format == "int4" and not is_stack)

    def layers_input_format(self, module: nn.Module) -> InputFormat | None:
        """With `None` QServe's layers always quantise their inputs, which `"int8"` only permits."""
        return self.input_format if self.format == "qserve" else self.scheme(module).input_format


class Rounder:
    """Quantises matrices by name. `weights` reads each, as `[N, K]`."""

    def __init__(self, weights: Mapping[str, Callable[[], Tensor]]) -> None:
        self._weights = weights
        self._families: dict[str, list[str]] = {}
        for name in weights:
            self._families.setdefault(_family(name), []).append(name)
        self._largest = functools.cache(self._largest_in)

    def quantized(self, name: str, scheme: Scheme, weight: Tensor, place: str) -> Quantized:
        """A refusal begins with `place`."""
        try:
            check_choice("weight", weight.dtype, FLOATS)
            result = self._rounded(name, scheme, weight.detach())
        except ValueError as error:
            raise ValueError(f"{place}: {error}") from None
        if result.scales.element_size() > 1 and not result.scales.isfinite().all():
            raise ValueError(f"{place}: expected finite values, got NaN or infinity")
        return result

    def _rounded(self, name: str, scheme: Scheme, weight: Tensor) -> Quantized:
        format, block = scheme.format, resolve_block(scheme.block, weight.shape)
        if format == "qserve":
            return quantize_int4(weight)
        if format in FOUR_BIT_FORMATS:
            # Engines fuse a module's matrices, such as q, k and v, and keep one global scale.
            shared = self._largest(_family(name)) if format == "nvfp4" else None
            return rounding.quantize(weight, format, block[1], not scheme.has_zeros, shared)
        if scheme.block != PER_CHANNEL and scheme.input_format == "fp8":
            return quantize(weight, block)  # Callers rely on these giving `Fp8Linear`.
        return quantize_weight(weight, format, group_size=block)

    def _largest_in(self, family: str) -> float:
        """A matrix that is not finite is refused under its own name."""
        sizes = (self._weights[name]().detach().abs().max() for name in self._families[family])
        return max((float(each) for each in sizes if each.isfinite()), default=0)


def _family(name: str) -> str:
    return name.rsplit(".", 2)[0] if name.count(".") > 1 else ""


def _shapes(name: str, module: nn.Module) -> Iterable[Sequence[int]]:
    slots = (slot for slot in slots_of(name, module) if not slot.expert)
    return (slot.part_of(module.get_parameter(slot.parameter)).shape for slot in slots)


def _fitting_side(modules: Mapping[str, nn.Module]) -> int:
    """The largest block that divides every matrix, or else the largest that transformers reads."""
    sides = {side for each in modules.items() for shape in _shapes(*each) for side in shape}
    dividing = (size for size in _SIDES if all(side % size == 0 for side in sides))
    even = (size for size in _SIDES if all(fp8.has_even_blocks(side, size) for side in sides))
    return next(dividing, None) or next(even, _SIDES[0])


def _in_whole_groups(modules: Mapping[str, nn.Module], size: int) -> dict[str, nn.Module]:
    kept = {x: y for x, y in modules.items() if all(k % size == 0 for _, k in _shapes(x, y))}
    if left := [name for name in modules if name not in kept]:
        warnings.warn(
            f"{survey.some_of(left)} stay unquantised: compressed-tensors takes only inputs that "
            f"are a multiple of {size} wide",
            stacklevel=1,
        )
    return kept
