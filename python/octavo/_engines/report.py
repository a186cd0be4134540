"""Says which of a model's quantised layers Octavo took, and why it left the others."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch


def report(
    engine: str,
    model: torch.nn.Module,
    layer_types: tuple[type, ...],
    is_taken: Callable[[Any], bool],
    reasons: Iterable[str],
) -> str:
    taken: list[str] = []
    left: list[str] = []
    for name, layer in model.named_modules():
        if not isinstance(layer, layer_types):
            continue
        if is_taken(layer):
            taken.append(name)
        elif not type(getattr(layer, "quant_method", None)).__name__.startswith("Unquantized"):
            left.append(name)
    if not left:
        return f"Octavo runs {_listed(taken)}."
    why = "; ".join(sorted(reasons)) or "their method does not let a plug-in choose the kernel"
    return f"Octavo runs {_listed(taken)}. {engine} runs {_listed(left)}, as {why}."


def _listed(names: Sequence[str]) -> str:
    patterns = dict.fromkeys(re.sub(r"\b\d+\b", "*", name) for name in names)
    count = f"{len(names)} quantised layer{'' if len(names) == 1 else 's'}"
    return f"{count} ({', '.join(patterns)})" if names else count
