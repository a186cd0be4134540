"""Quantises a model that is already in memory."""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from octavo._arguments import wrong_type
from octavo._formats.matrix import Matrix
from octavo._formats.writing import Writer
from octavo._models import layers
from octavo._models.recipe import Format, Recipe, Rounder
from octavo._models.slots import Slot, slots_of
from octavo._operands import InputFormat
from octavo.nn._frozen import FrozenModule

Model = TypeVar("Model", bound=nn.Module)


@torch.no_grad()
def convert(
    model: Model,
    format: Format = "fp8",
    *,
    skip: Sequence[str] = (),
    block: int | None = None,
    input_format: InputFormat | None = None,
) -> Model:
    """Replaces the model's `Linear`, `Conv1D` and experts modules with quantised ones, in place.

    Embeddings, routers and heads are left alone, and so is a layer that has hooks, or whose weight
    is tied or is read by other modules. If any layer is refused, the model is unchanged.

    Args:
        format: `"fp8"` has a scale for each square block, and `"fp8-channel"` and `"int8"` have one
            for each channel. `"int4"`, `"mxfp4"` and `"nvfp4"` are as in `quantize_weight`, and
            `"w4a8"` is QServe's 4-bit format.
        skip: More modules to leave alone, by any run of parts of their names, such as `self_attn`,
            `layers.0` or `vision*`. Stacked experts are one module.
        block: The side of FP8's blocks. By default the largest of 128, 64 and 32 that divides every
            matrix, or else every side that is longer than a block, or else 128.
        input_format: As in `octavo.linear`. By default it is the 8-bit type that goes with 8-bit
            weights or QServe's, and `"none"` for the others. The model's config records it.
    """
    if not isinstance(model, nn.Module):
        raise wrong_type("model", "a torch.nn.Module", model)
    if any(isinstance(each, FrozenModule) for each in model.modules()):
        raise ValueError("model: expected unquantised layers alone, as its config names one format")

    def read(slot: Slot) -> Tensor:
        weight = model.get_parameter(slot.parameter_name)
        if weight.is_meta:
            raise ValueError(
                f"{slot.module}: expected weights with values, got them on the meta device"
            )
        return slot.part_of(weight)

    recipe = Recipe.of(model, format, skip, block, input_format)
    replace_modules(model, recipe, read)
    return model


def replace_modules(
    model: Any,
    recipe: Recipe,
    read: Callable[[Slot], Tensor],
    steps: Callable[[Any], Any] = iter,
) -> None:
    """`steps` goes through the modules, and may show the progress."""
    slots = [slot for each in recipe.modules.items() for slot in slots_of(*each)]
    schemes = {slot.name: recipe.scheme(recipe.modules[slot.module]) for slot in slots}
    rounder = Rounder({slot.name: partial(read, slot) for slot in slots})

    def quantized(slot: Slot) -> Matrix:
        return rounder.quantized(slot.name, schemes[slot.name], read(slot), slot.module)

    made: dict[nn.Module, nn.Module] = {}
    for name, module in steps(recipe.modules.items()):
        if module not in made:
            layer = layers.layer_for(name, module, quantized, recipe.layers_input_format(module))
            assert layer is not None
            made[module] = layer
    for name, module in recipe.modules.items():
        layers.put_in_place(model, name, made[module])
    if "transformers" in sys.modules:  # Or else none of its models can be here.
        from octavo._models.quantizer import mark_converted

        mark_converted(model, Writer(schemes))
