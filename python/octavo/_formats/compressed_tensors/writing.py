"""The config and the tensors for any mixture of formats."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from octavo._formats.compressed_tensors.groups import EIGHT_BIT, LAYOUTS
from octavo._formats.scheme import PER_CHANNEL, Scheme, is_packed
from octavo._formats.words import BYTE_ZERO, as_words, packed_nibbles
from octavo._four_bit.stored import Stored
from octavo._regrid import BlockScaled

_EXPERTS = r".*\.experts\.\d+\."
_SCALE_TYPES = {"mxfp4": "torch.uint8", "nvfp4": "torch.float8_e4m3fn"}
_TYPES = {format: kind for kind, format in EIGHT_BIT.items()}


def config(
    schemes: Mapping[str, Scheme], classes: Sequence[str], unquantized: Sequence[str]
) -> dict[str, Any]:
    """`schemes` has each weight's, by its key."""
    groups = [_group(*each) for each in _targets(schemes, classes).items()]
    layouts = {group["format"] for group in groups}
    return {
        "quant_method": "compressed-tensors",
        "format": layouts.pop() if len(layouts) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": {f"group_{number}": group for number, group in enumerate(groups)},
        "ignore": list(unquantized),
    }


def with_idle_fp8_group(config: dict[str, Any], name: str) -> dict[str, Any]:
    """Its pattern matches only `name`, which no module has."""
    groups = config["config_groups"]
    idle = _group(Scheme("fp8", PER_CHANNEL, "none"), [f"re:{name}$"])
    return config | {"config_groups": groups | {f"group_{len(groups)}": idle}}


def _targets(schemes: Mapping[str, Scheme], classes: Sequence[str]) -> dict[Scheme, list[str]]:
    """The commonest scheme takes the classes. transformers knows the experts' by a pattern."""
    experts = {scheme for key, scheme in schemes.items() if re.match(_EXPERTS, key)}
    by_pattern = len(experts) == 1 and len(set(schemes.values())) > 1
    layers: dict[Scheme, list[str]] = {}
    for key, scheme in schemes.items():
        if not (by_pattern and re.match(_EXPERTS, key)):
            layers.setdefault(scheme, []).append(key.removesuffix(".weight"))
    commonest = max(layers, key=lambda scheme: len(layers[scheme]))
    targets = {commonest: list(classes)} | {x: y for x, y in layers.items() if x != commonest}
    if by_pattern:
        targets.setdefault(experts.pop(), []).append(f"re:{_EXPERTS}")
    return targets


def _group(scheme: Scheme, targets: list[str]) -> dict[str, Any]:
    format, (rows, cols) = scheme.format, scheme.block
    weights: dict[str, Any] = {
        "type": "int" if format.startswith("int") else "float",
        "num_bits": 8 if format in _TYPES else 4,
        "symmetric": not scheme.has_zeros,
        "strategy": "channel",
    }
    if rows != 1:
        weights |= {"strategy": "block", "block_structure": [rows, cols]}
    elif cols is not None:
        strategy = "tensor_group" if format == "nvfp4" else "group"
        weights |= {"strategy": strategy, "group_size": cols}
    if format in _SCALE_TYPES:
        weights["scale_dtype"] = _SCALE_TYPES[format]
    if scheme.has_g_idx:
        weights["actorder"] = "group"
    inputs = None
    if scheme.input_format != "none":
        numbers = {"type": _TYPES[scheme.input_format], "num_bits": 8, "symmetric": True}
        inputs = numbers | {"strategy": "token", "dynamic": True}
    is_in_words = format == "int8" and is_packed(format, scheme.input_format)
    layout = LAYOUTS["int4" if is_in_words else format]
    return {"targets": targets, "weights": weights, "input_activations": inputs, "format": layout}


def tensors(key: str, weight: BlockScaled | Stored, scheme: Scheme) -> dict[str, Tensor]:
    if not isinstance(weight, Stored):
        if not is_packed(scheme.format, scheme.input_format):
            return {key: weight.codes, f"{key}_scale": weight.scales}
        words, shape = (
            as_words(weight.codes.view(torch.uint8) ^ BYTE_ZERO),
            torch.tensor(weight.shape),
        )
        return {f"{key}_packed": words, f"{key}_scale": weight.scales, f"{key}_shape": shape}
    parts = {"packed": weight.codes, "scale": weight.scales}
    if weight.format == "int4":
        parts |= {"packed": as_words(weight.codes), "shape": torch.tensor(weight.shape)}
    if weight.zeros is not None:
        parts["zero_point"] = packed_nibbles(weight.zeros.mT).mT
    if weight.g_idx is not None:
        parts["g_idx"] = weight.groups().int()
    if (factors := weight.global_scales()) is not None:
        lone = factors.flatten()[:1]
        parts["global_scale"] = 1 / (lone if (factors == lone).all() else factors)
    return {f"{key}_{suffix}": tensor for suffix, tensor in parts.items()}
