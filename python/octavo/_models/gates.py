"""Finds the `Gate` that an experts module applies between its two products."""

import copy
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from octavo._moe.gate import Gate, Layout, gated


def gate_options(experts: nn.Module) -> dict[str, Any]:
    """For a layer of experts: a gate and its limit, or else the module's own activation.

    Models gate in many ways under the same names, so this asks the function itself.
    """
    activation, layout = _ModelsActivation(experts), _layout_of(experts)
    steps = torch.linspace(-10, 10, 81, device="cpu", dtype=torch.float32).sinh()
    gates, ups = torch.meshgrid(steps, steps, indexing="xy")
    pairs = torch.stack([gates, ups], -1 if layout == "interleaved" else -2).flatten(1)
    products = gates if layout == "ungated" else pairs
    size = 1 + ups.abs()  # Up multiplies whatever error the function has near 0.
    want = activation(products.clone()) / size
    for gate, limit in _candidates(experts, layout):
        if torch.allclose(gated(products, gate, limit) / size, want, atol=1e-6):
            return {"gate": gate, "limit": limit}
    return {"gate": Gate(layout=layout), "activation": activation}


def _layout_of(experts: nn.Module) -> Layout:
    if not experts.has_gate:
        return "ungated"
    return "halves" if getattr(experts, "is_concatenated", True) else "interleaved"


def _candidates(experts: nn.Module, layout: Layout) -> Iterator[tuple[Gate, float | None]]:
    """Every gate that the module's constants could make, the plainest first."""

    def constants(*words: str) -> list[float]:
        return [
            float(value)
            for module in experts.modules()
            for name, value in vars(module).items()
            if type(value) in (int, float) and value > 0 and any(word in name for word in words)
        ]

    caps, limits = [None, *constants("cap", "beta")], [None, *constants("limit")]
    for limit, gate_cap, up_cap, offset in itertools.product(limits, caps, caps, (0.0, 1.0)):
        for alpha in (1.0, *constants("alpha")):
            yield Gate("silu", layout, alpha, offset, gate_cap, up_cap), limit
        for function in ("gelu_tanh", "relu2"):
            yield Gate(function, layout, 1.0, offset, gate_cap, up_cap), limit


class _ModelsActivation:
    def __init__(self, experts: nn.Module) -> None:
        self._shell: Any = copy.copy(experts)
        # It must not keep the unquantised weights alive, as accelerate's patches would.
        self._shell._parameters = {}
        for patch in ("forward", "_old_forward", "_hf_hook"):
            vars(self._shell).pop(patch, None)

    def __call__(self, x: Tensor) -> Tensor:
        result: Tensor = (
            self._shell._apply_gate(x) if self._shell.has_gate else self._shell.act_fn(x)
        )
        return result
