"""The config's groups. Each has a scheme, and targets that say which layers follow it."""

import re
from dataclasses import dataclass

from octavo._formats.scheme import PER_CHANNEL, PER_TENSOR, Block, Scheme
from octavo._formats.settings import Settings
from octavo._operands import InputFormat

LAYOUTS = {
    "fp8": "float-quantized",
    "int8": "int-quantized",
    "int4": "pack-quantized",
    "mxfp4": "mxfp4-pack-quantized",
    "nvfp4": "nvfp4-pack-quantized",
}
EIGHT_BIT: dict[str, InputFormat] = {"float": "fp8", "int": "int8"}
_READ_LAYOUTS = (*LAYOUTS.values(), "naive-quantized", "mxfp8-quantized")
_STRATEGIES = ("tensor", "channel", "group", "tensor_group", "block")


@dataclass(frozen=True)
class Group:
    scheme: Scheme
    names: frozenset[str]
    patterns: tuple[re.Pattern[str], ...]

    def rank(self, layer: str) -> int:
        """Lowest if it names the layer. Only the model knows classes, so any class may be its."""
        if layer in self.names or any(each.match(layer) for each in self.patterns):
            return 0
        return 1 if "Linear" in self.names else 2


def groups_of(settings: Settings) -> list[Group]:
    settings.choice("format", *_READ_LAYOUTS, "mixed-precision")
    if settings.content.get("transform_config"):
        raise settings.refusal("transform_config", "none, as Octavo applies no rotations")
    if settings.content.get("sparsity_config"):
        settings.section("sparsity_config").choice("format", "dense")
    return [_group(each) for each in settings.sections("config_groups") if each.has("weights")]


def _group(group: Settings) -> Group:
    group.choice("format", *_READ_LAYOUTS, None)
    targets = group.content.get("targets") or []
    try:
        patterns = tuple(re.compile(each[3:]) for each in targets if each.startswith("re:"))
    except (AttributeError, TypeError, re.error):
        raise group.refusal("targets", "a list of names and patterns") from None
    return Group(_scheme(group), frozenset(targets), patterns)


def _scheme(group: Settings) -> Scheme:
    weights = group.section("weights")
    kind = weights.choice("type", *EIGHT_BIT, default="int")
    format: str = EIGHT_BIT[kind]
    if weights.choice("num_bits", 4, 8, default=8) == 4:
        is_nvfp4 = kind == "float" and weights.choice("group_size", 16, 32) == 16
        format = "int4" if kind == "int" else "nvfp4" if is_nvfp4 else "mxfp4"
    symmetries = (True, False) if format == "int4" else (True,)
    has_zeros = not weights.choice("symmetric", *symmetries, default=True)
    has_g_idx = weights.content.get("actorder") in ("group", "dynamic", True)
    block = _block(weights, format)
    return Scheme(format, block, _input_format(group, format), has_zeros, has_g_idx)


def _block(weights: Settings, format: str) -> Block:
    size = weights.group_size("group_size")
    implied = "group" if size else "channel" if weights.has("group_size") else "tensor"
    choices = _STRATEGIES if format in EIGHT_BIT.values() else _STRATEGIES[:-1]
    strategy = weights.choice("strategy", *choices, default=implied)
    if strategy == "block":
        return weights.block("block_structure")
    return {"tensor": PER_TENSOR, "channel": PER_CHANNEL}.get(strategy, (1, size))


def _input_format(group: Settings, format: str) -> InputFormat:
    """Inputs get their scales as they come, so stored scales and zero points do not matter."""
    if not group.has("input_activations"):
        return "none"
    inputs = group.section("input_activations")
    bits = inputs.content.get("num_bits", 8)
    if bits == 8:
        return EIGHT_BIT[inputs.choice("type", *EIGHT_BIT, default="int")]
    return next((own for own in EIGHT_BIT.values() if own == format and bits != 16), "none")
