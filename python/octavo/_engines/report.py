"""Says which of a model's quantised layers Octavo took, and why it left the others."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch


def report(
    engine: str,
    model: torch.nn.Module,
    linear_types: tuple[type, ...],
    experts_type: type,
    is_taken: Callable[[Any], bool],
    reasons: Iterable[str],
) -> str:
    taken: list[str] = []
    linear: list[str] = []
    experts: list[str] = []
    for name, layer in model.named_modules():
        method = type(getattr(layer, "quant_method", None)).__name__
        if not isinstance(layer, (*linear_types, experts_type)):
            continue
        if is_taken(layer):
            taken.append(name)
        elif not method.startswith("Unquantized"):
            (experts if isinstance(layer, experts_type) else linear).append(name)
    lines = [f"Octavo runs {_listed(taken)}."]
    if linear:
        why = "; ".join(sorted(reasons)) or "their method does not let a plug-in choose the kernel"
        lines.append(f"{engine} runs {_listed(linear)}, as {why}.")
    if experts:
        lines.append(f"{engine} runs {_listed(experts)}, as Octavo takes only linear layers.")
    return " ".join(lines)


def _listed(names: Sequence[str]) -> str:
    patterns = dict.fromkeys(re.sub(r"\b\d+\b", "*", name) for name in names)
    count = f"{len(names)} quantised layer{'' if len(names) == 1 else 's'}"
    return f"{count} ({', '.join(patterns)})" if names else count
