"""Each kind of weight and of quantised input, as the operators take it."""

from typing import Literal

import torch

from octavo._arguments import check_choice, wrong_type
from octavo._gather import gathered
from octavo._int4.weight import Int4Weight, unpack_weight
from octavo._int8 import Int8Rows
from octavo._native import FORMATS
from octavo._quantize import QuantizedTensor
from octavo._weight import FourBitWeight, Weight

AnyWeight = Weight | QuantizedTensor | Int4Weight
InputFormat = Literal["none", "fp8", "int8"]
INPUT_FORMATS = ("none", "fp8", "int8")  # In the order of C++'s.
# When it is left out, a `Weight` lets Octavo choose, and the other types promise to quantise.
_CHOOSE, _QUANTIZE = -1, -2


def weight_arguments(name: str, weight: object) -> tuple[object, ...]:
    if isinstance(weight, FourBitWeight):
        return weight.repacked.arguments()
    if isinstance(weight, Int4Weight):
        return unpack_weight(weight)
    if not isinstance(weight, (Weight, QuantizedTensor)):
        raise wrong_type(
            name,
            "a QuantizedTensor, as octavo.quantize returns, a Weight or an Int4Weight",
            weight,
        )
    index = FORMATS[weight.format if isinstance(weight, Weight) else "fp8"]
    # The shape is the codes' own, which C++ checks.
    return weight.codes, weight.scales, None, None, index, 0, 0, *weight.block


def input_format_argument(input_format: str | None, weight: object) -> int:
    if input_format is None:
        return _CHOOSE if isinstance(weight, Weight) else _QUANTIZE
    check_choice("input_format", input_format, INPUT_FORMATS)
    return INPUT_FORMATS.index(input_format)


def matmul_arguments(a: object, b: object) -> tuple[object, ...]:
    weight = weight_arguments("b", b)
    if isinstance(b, Int4Weight) or (isinstance(b, Weight) and b.format == "int8"):
        if not isinstance(a, Int8Rows):
            raise wrong_type(
                "a", "Int8Rows for integer weights, as octavo.quantize_int8 returns", a
            )
        return a.codes, a.scales, a.sums, 1, 1, *weight
    if not isinstance(a, QuantizedTensor):
        raise wrong_type("a", "a QuantizedTensor, as octavo.quantize returns", a)
    if isinstance(b, FourBitWeight):
        a = gathered("a", a, b)
    return a.codes, a.scales, None, *a.block, *weight


def linear_arguments(x: object, weight: object, input_format: str | None) -> tuple[object, ...]:
    if not isinstance(x, torch.Tensor):
        raise wrong_type("x", "a tensor", x)
    if isinstance(weight, FourBitWeight):
        x = gathered("x", x, weight)
    return x, *weight_arguments("weight", weight), input_format_argument(input_format, weight)
