"""Says which of a model's quantised layers Octavo took, and why it left the others."""

import re
from collections.abc import Iterable, Sequence

import torch
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

from octavo._vllm.kernel import Kernel


def report(model: torch.nn.Module, reasons: Iterable[str]) -> str:
    taken: list[str] = []
    linear: list[str] = []
    experts: list[str] = []
    for name, layer in model.named_modules():
        if not isinstance(layer, (LinearBase, ParallelLMHead, RoutedExperts)):
            continue
        if _leads_to_octavo(layer.quant_method) or _leads_to_octavo(getattr(layer, "scheme", None)):
            taken.append(name)
        elif not type(layer.quant_method).__name__.startswith("Unquantized"):
            (experts if isinstance(layer, RoutedExperts) else linear).append(name)
    lines = [f"Octavo runs {_listed(taken)}."]
    if linear:
        why = "; ".join(sorted(reasons)) or "their method does not let a plug-in choose the kernel"
        lines.append(f"vLLM runs {_listed(linear)}, as {why}.")
    if experts:
        lines.append(f"vLLM runs {_listed(experts)}, as Octavo takes only linear layers.")
    return " ".join(lines)


def _leads_to_octavo(owner: object) -> bool:
    """A method may hold a kernel or its class under any name, or within a scheme or a wrapper."""
    if isinstance(owner, Kernel) or (isinstance(owner, type) and issubclass(owner, Kernel)):
        return True
    is_holder = any(hasattr(owner, name) for name in ("apply", "apply_weights"))
    if not is_holder or isinstance(owner, (type, torch.nn.Module)):
        return False
    return any(map(_leads_to_octavo, getattr(owner, "__dict__", {}).values()))


def _listed(names: Sequence[str]) -> str:
    patterns = dict.fromkeys(re.sub(r"\b\d+\b", "*", name) for name in names)
    count = f"{len(names)} quantised layer{'' if len(names) == 1 else 's'}"
    return f"{count} ({', '.join(patterns)})" if names else count
