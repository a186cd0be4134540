"""The layer that stands in for a module of experts, and the names of its weights."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from octavo._operands import InputFormat
from octavo._regrid import BlockScaled
from octavo.nn import QuantizedExperts
from octavo.nn._experts import Activation, LoopedExperts, experts_of


def stacked_names(experts: nn.Module) -> tuple[str, str]:
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"


def projections_in(stacked_name: str) -> tuple[str, ...]:
    """What a stacked tensor holds of each expert."""
    return ("gate_proj", "up_proj") if stacked_name == "gate_up_proj" else (stacked_name,)


def unstacked(stacked_name: str, stack: Tensor) -> Iterator[tuple[int, str, Tensor]]:
    """Each expert's number, with the name and the matrix of each of its projections."""
    names = projections_in(stacked_name)
    for expert, matrices in enumerate(stack):
        for name, matrix in zip(names, matrices.chunk(len(names)), strict=True):
            yield expert, name, matrix


def experts_for(
    module: nn.Module, gate_up: BlockScaled, down: BlockScaled, input_format: InputFormat | None
) -> QuantizedExperts:
    activation = _ModelsActivation(module)
    limit = getattr(module, "limit", None) or getattr(module, "swiglu_limit", None)
    if module.has_gate and _is_silu_gate(activation, limit):
        return experts_of(gate_up, down, limit=limit, input_format=input_format)
    return experts_of(gate_up, down, activation=activation, input_format=input_format)


def looped_experts_for(module: nn.Module, experts: Sequence[dict[str, nn.Module]]) -> LoopedExperts:
    return LoopedExperts(experts, _ModelsActivation(module))


class _ModelsActivation:
    """What an experts module applies between its two products."""

    def __init__(self, experts: nn.Module) -> None:
        self._shell: Any = copy.copy(experts)
        self._shell._parameters = {}  # It must not keep the unquantised weights alive.

    def __call__(self, x: Tensor) -> Tensor:
        result: Tensor = (
            self._shell._apply_gate(x) if self._shell.has_gate else self._shell.act_fn(x)
        )
        return result


def _is_silu_gate(activation: Activation, limit: float | None) -> bool:
    """Models gate in many ways under the same names, so this asks the function itself."""
    gate = torch.linspace(-4, 4, 64, device="cpu", dtype=torch.float32).sinh().pow(3).view(2, -1)
    up = gate.flip(1) + 0.3
    bound = limit or torch.inf
    expected = nn.functional.silu(gate.clamp(max=bound)) * up.clamp(-bound, bound)
    return torch.allclose(activation(torch.cat([gate, up], 1)), expected, atol=1e-6)
