"""Quantises a model that is already in memory."""

from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import nn

from octavo._arguments import wrong_type
from octavo._models import layers, survey
from octavo._models.recipe import Format, Recipe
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

    Embeddings, routers and heads are left alone, and so is a layer whose weight is tied, or is read
    by other modules. If any layer is refused, the model is unchanged.

    Args:
        format: `"fp8"` has a scale for each square block, and `"fp8-channel"` and `"int8"` have one
            for each channel. `"w4a8"` is QServe's 4-bit format.
        skip: More modules to leave alone, by any run of parts of their names, such as `self_attn`,
            `layers.0` or `vision*`. Stacked experts are one module.
        block: The side of FP8's blocks. By default the largest of 128, 64 and 32 that divides every
            matrix, or else 128.
        input_format: As in `octavo.linear`. By default it is the 8-bit type that goes with the
            weights. The model's config records it.
    """
    if not isinstance(model, nn.Module):
        raise wrong_type("model", "a torch.nn.Module", model)
    if any(isinstance(each, FrozenModule) for each in model.modules()):
        raise ValueError("model: expected unquantised layers alone, as its config names one format")
    chosen = survey.worth_quantizing(model, skip)
    if not chosen:
        raise ValueError("model: expected layers to quantise inside it, but found none")
    recipe = Recipe.of(format, block, input_format, chosen.values())
    config = recipe.config(model, chosen)
    made: dict[nn.Module, nn.Module] = {}
    for name, module in chosen.items():
        if module not in made:
            made[module] = _quantized(name, module, recipe).train(module.training)
    for name, module in chosen.items():
        model.set_submodule(name, made[module])
    if hasattr(model, "save_pretrained"):
        model.config.quantization_config = config  # type: ignore[union-attr]
    return model


def _quantized(name: str, module: nn.Module, recipe: Recipe) -> nn.Module:
    weights = dict(module.named_parameters())
    if any(weight.is_meta for weight in weights.values()):
        raise ValueError(f"{name}: expected weights with values, got them on the meta device")
    if survey.is_linear(module):
        return recipe.linear(name, weights["weight"], weights.get("bias"), survey.is_conv1d(module))
    stacks = layers.stacked_names(module)
    if recipe.makes_stacks:
        gate_up, down = (recipe.stack(name, weights[each]) for each in stacks)
        return layers.experts_for(module, gate_up, down, recipe.input_format)
    experts: list[dict[str, nn.Module]] = [{} for _ in weights["down_proj"]]
    for stack in stacks:
        for expert, projection, matrix in layers.unstacked(stack, weights[stack]):
            experts[expert][projection] = recipe.linear(name, matrix)
    return layers.looped_experts_for(module, experts)
