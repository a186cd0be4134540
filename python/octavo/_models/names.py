"""How transformers' conversions lead from a checkpoint's keys to a model's, and back."""

import copy
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    PrefixChange,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)

from octavo._models import survey
from octavo._models.slots import slots_in

_EXPERTS = "experts.*."


@dataclass(frozen=True)
class Route:
    targets: tuple[str, ...]
    """The model's tensors that a key goes into."""
    pattern: str | None = None
    """The converter's pattern that took it, if one did."""
    may_transpose: bool = False
    """Whether it is transposed unless it has its target's shape."""
    sources: int = 1
    """How many kinds of tensor are joined."""

    @property
    def stacks_experts(self) -> bool:
        return _EXPERTS in (self.pattern or "")


def with_experts_one_by_one(model: Any, conversions: Sequence[Any]) -> list[Any]:
    """Quantisers store experts one by one, even where the unquantised model's files stack them."""
    experts = filter(survey.has_usual_layout, filter(survey.is_experts, model.modules()))
    stacks = sorted({name for module in experts for name in survey.weight_names(module)})
    return [*conversions, *map(_stacking, stacks)]


def routes(
    model: Any, state: dict[str, Tensor], conversions: Sequence[Any], keys: Iterable[str]
) -> dict[str, Route]:
    """For the keys that lead to one of the model's tensors in `state`."""
    conversions = copy.deepcopy(conversions)  # They remember what they have matched.
    renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
    converters = [each for each in conversions if isinstance(each, WeightConverter)]
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
    found = {}
    for key in sorted(keys, key=dot_natural_key):
        name, pattern = rename_source_key(
            key, renamings, converters, model.base_model_prefix, state
        )
        if name not in state and key in state:
            name, pattern = key, None
        if name not in state:
            continue
        if pattern is None:
            found[key] = Route((name,))
            continue
        converter = by_pattern[pattern]
        first = converter.target_patterns[0]
        targets = tuple(name.replace(first, each) for each in converter.target_patterns)
        checks = any(getattr(each, "check_dims", False) for each in converter.operations)
        found[key] = Route(targets, pattern, checks, len(converter.source_patterns))
    return found


def converted_keys(model: Any, keys: Iterable[str]) -> list[str]:
    """Those that transformers does more to than rename."""
    parameters = dict(model.named_parameters())  # A state dict would unpack every 4-bit weight.
    found = routes(model, parameters, get_model_conversion_mapping(model), keys)
    return [key for key, route in found.items() if route.pattern is not None]


def splits_weights(model: Any) -> bool:
    """Whether the model has a conversion that cuts one layer's weight into several."""
    return any(
        isinstance(each, WeightConverter)
        and len(each.target_patterns) > 1
        and each.source_patterns[0].endswith(".weight")
        for each in get_model_conversion_mapping(model)
    )


def conversions_for_saving(model: Any) -> list[Any]:
    """Those that its files needed, and any that split experts, as quantised readers expect."""
    every = get_model_conversion_mapping(model, add_legacy=False)
    used = getattr(model, "_weight_conversions", None)
    if used is None:
        used = [each for each in every if not isinstance(each, PrefixChange)]
    # The model's own come first once they are reversed.
    return [*used, *filter(_splits_experts, every)]


def splits_experts(conversions: Sequence[Any]) -> bool:
    return any(map(_splits_experts, conversions))


def stored_one_by_one(
    model: Any, conversions: Sequence[Any], weights: Mapping[str, Tensor], kept: Collection[str]
) -> dict[str, Tensor]:
    """By their keys in a quantised checkpoint. Stacks are split, unless `kept` and stored stacked.

    Nothing is fused or transposed, as transformers could not undo that with scales. It takes a
    weight in the model's own layout too.
    """
    split: dict[str, Tensor] = {}
    leaves_stacks = not splits_experts(conversions)
    for name, weight in weights.items():
        if weight.dim() > 2 and leaves_stacks and name not in kept:
            module, _, stack = name.rpartition(".")
            split |= {x.name: x.part_of(weight) for x in slots_in(module, stack, len(weight))}
        else:
            split[name] = weight
    simple = [x for x in conversions if isinstance(x, WeightRenaming) or _splits_experts(x)]
    # Where files call a stack something else, transformers would not find its scales.
    unrenamed = {
        name: split.pop(name)
        for name in (kept if leaves_stacks else ())
        if split[name].dim() > 2
        and not next(iter(as_stored(model, simple, {name: split[name]}))).endswith("_proj")
    }
    stored = as_stored(model, simple, split) | unrenamed
    # transformers 5.17 drops every axis of length 1 as it splits a stack, and a proxy has one.
    return {key: x.reshape(-1, 1) if x.dim() < 2 else x for key, x in stored.items()}


def as_stored(
    model: Any, conversions: Sequence[Any], tensors: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    asked = SimpleNamespace(
        _weight_conversions=list(conversions),
        config=model.config,
        get_parameter=model.get_parameter,
    )
    stored: dict[str, Tensor] = revert_weight_conversion(asked, dict(tensors))  # type: ignore[arg-type]
    return stored


def _stacking(stack: str) -> Any:
    parts = ["gate_proj", "up_proj"] if stack == "gate_up_proj" else [stack]
    operations = [MergeModulelist(dim=0), *([Concatenate(dim=1)] if len(parts) > 1 else [])]
    sources = [f".experts.*.{part}.weight" for part in parts]
    return WeightConverter(sources, f".experts.{stack}", operations)


def _splits_experts(conversion: Any) -> bool:
    return any(_EXPERTS in pattern for pattern in conversion.source_patterns)
