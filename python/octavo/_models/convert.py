"""Quantises a model that is already in memory."""

from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import nn

from octavo._arguments import wrong_type
from octavo._models import layers, survey
from octavo._models.recipe import Format, Recipe
from octavo.nn._frozen import FrozenModule
from octavo.nn._linear import linear_of

Model = TypeVar("Model", bound=nn.Module)


@torch.no_grad()
def convert(
    model: Model, format: Format = "fp8", *, skip: Sequence[str] = (), block: int | None = None
) -> Model:
    """Replaces the model's `Linear`, `Conv1D` and experts modules with quantised ones, in place.

    Embeddings, routers and heads are left alone, and so is a layer whose weight is tied, or is read
    by other modules. If any layer is refused, the model is unchanged.

    Args:
        skip: More modules to leave alone, by any run of parts of their names, such as `self_attn`,
            `layers.0` or `vision*`. Stacked experts are one module.
        block: The side of FP8's blocks. By default the largest of 128, 64 and 32 that divides every
            matrix, or else 128.
    """
    if not isinstance(model, nn.Module):
        raise wrong_type("model", "a torch.nn.Module", model)
    if any(isinstance(each, FrozenModule) for each in model.modules()):
        raise ValueError("model: expected unquantised layers alone, as its config names one format")
    chosen = survey.worth_quantizing(model, skip)
    if not chosen:
        raise ValueError("model: expected layers to quantise inside it, but found none")
    recipe = Recipe.of(format, block, chosen.values())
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
        weight = weights["weight"].mT if survey.is_conv1d(module) else weights["weight"]
        return layers.linear_for(module, recipe.matrix(name, weight), weights.get("bias"))
    stacks = layers.stacked_names(module)
    if recipe.format == "fp8":
        return layers.fp8_experts_for(module, *(recipe.fp8(name, weights[each]) for each in stacks))
    experts: list[dict[str, nn.Module]] = [{} for _ in weights["down_proj"]]
    for stack in stacks:
        for expert, projection, matrix in layers.unstacked(stack, weights[stack]):
            experts[expert][projection] = linear_of(recipe.matrix(name, matrix))
    return layers.looped_experts_for(module, experts)
