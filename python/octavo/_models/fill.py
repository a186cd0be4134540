"""Reads the weights that a model's proxies stand for, one module at a time."""

import warnings
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.utils.logging import tqdm

from octavo._formats.matrix import Matrix, values
from octavo._models import layers, survey
from octavo._models.convert import replace_modules
from octavo._models.intake import Intake
from octavo._models.quantizer import mark_quantized
from octavo._models.slots import Slot
from octavo._operands import InputFormat


def filled(intake: Intake, device: torch.device | None, input_format: InputFormat | None) -> Any:
    """With no `device`, each weight goes where transformers has put its proxy."""
    model, checkpoint = intake.model, intake.checkpoint

    def read(slot: Slot) -> Matrix:
        return intake.read(slot, device or model.get_parameter(slot.parameter_name).device)

    def read_values(slot: Slot) -> Tensor:
        return values(read(slot), intake.blanks[slot.parameter_name].dtype)

    if intake.recipe is not None:
        replace_modules(model, intake.recipe, read_values, partial(tqdm, desc="Quantising"))
    else:
        made: dict[nn.Module, nn.Module | None] = {}
        for name, module in tqdm(_with_codes(intake).items(), desc="Loading quantised weights"):
            if module not in made:
                inputs = input_format or _stored_input_format(intake, name, module)
                made[module] = layers.layer_for(name, module, read, inputs)
            if (layer := made[module]) is not None:
                layers.put_in_place(model, name, layer)
        settings = checkpoint.settings
        mark_quantized(model, settings[0].content if settings else {"quant_method": "qoq"})
    _fill_the_rest(intake, device)
    model.name_or_path = model.config.name_or_path = str(checkpoint.folder)
    model.requires_grad_(False)
    return model if device is None else model.to(device)


def _with_codes(intake: Intake) -> dict[str, nn.Module]:
    """The modules that a layer can stand in for, and whose stored weights are quantised."""
    return {
        name: module
        for name, module in survey.replaceable(intake.model).items()
        if any(sheet.is_quantized for sheet in _sheets(intake, name, module))
    }


def _sheets(intake: Intake, name: str, module: nn.Module) -> list[Any]:
    return [x for own in survey.weight_names(module) for x in intake.sheets(f"{name}.{own}")]


def _stored_input_format(intake: Intake, name: str, module: nn.Module) -> InputFormat | None:
    """Where a module's weights differ, unquantised inputs suit them all."""
    said = {sheet.input_format for sheet in _sheets(intake, name, module) if sheet.is_quantized}
    return said.pop() if len(said) == 1 else "none"


def _fill_the_rest(intake: Intake, device: torch.device | None) -> None:
    """Dequantises the weights that no layer has taken."""
    tensors = [
        (name, module, own, tensor)
        for name, module in intake.model.named_modules(remove_duplicate=False)
        for own, tensor in (module._parameters | module._buffers).items()
    ]
    made: dict[Tensor, Tensor] = {}
    stacks = []
    for name, _, own, proxy in tensors:
        key = f"{name}.{own}".removeprefix(".")
        if key in intake.deferred and proxy is not None and proxy.dtype == torch.int64:
            value = intake.values(key, device or proxy.device)
            made[proxy] = nn.Parameter(value) if isinstance(proxy, nn.Parameter) else value
            if value.dim() == 3 and any(sheet.is_quantized for sheet in intake.sheets(key)):
                stacks.append(key)
    for _, module, own, proxy in tensors:
        if proxy in made:
            setattr(module, own, made[proxy])
    if stacks:
        warnings.warn(
            f"{survey.some_of(stacks)} are dequantised: no layer takes their layout or formats",
            stacklevel=1,
        )
