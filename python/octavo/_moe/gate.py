"""What lies between an expert's two products."""

import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from octavo._arguments import check_choice, wrong_type

# In the order of C++'s.
FUNCTIONS = ("silu", "gelu_tanh", "relu2")
LAYOUTS = ("halves", "interleaved", "ungated")


@dataclass(frozen=True)
class Gate:
    """The hidden values of `moe` are `function(gate) * (up + up_offset)`.

    Args:
        function: `"silu"` is `gate * sigmoid(alpha * gate)`, `"gelu_tanh"` is GELU's approximation
            with tanh, and `"relu2"` is `max(gate, 0)` squared.
        layout: The order of the rows in `gate_up`. `"halves"` has all of the gate and then all of
            up. With `"interleaved"`, even rows are the gate. `"ungated"` has only `I` rows, and
            the value is `function(row)`.
        gate_cap, up_cap: `cap * tanh(value / cap)` takes the value's place, except inside the
            sigmoid.
    """

    function: Literal["silu", "gelu_tanh", "relu2"] = "silu"
    layout: Literal["halves", "interleaved", "ungated"] = "halves"
    alpha: float = 1.0
    up_offset: float = 0.0
    gate_cap: float | None = None
    up_cap: float | None = None

    def __post_init__(self) -> None:
        check_choice("function", self.function, FUNCTIONS)
        check_choice("layout", self.layout, LAYOUTS)


SWIGLU = Gate()


def check_gate(gate: object) -> None:
    if not isinstance(gate, Gate):
        raise wrong_type("gate", "an octavo.Gate", gate)


def gate_arguments(gate: Gate) -> tuple[float, ...]:
    """As the operators take it."""
    check_gate(gate)
    kinds = FUNCTIONS.index(gate.function), LAYOUTS.index(gate.layout)
    return *kinds, gate.alpha, gate.up_offset, gate.gate_cap or 0.0, gate.up_cap or 0.0


def gated(products: Tensor, gate: Gate, limit: float | None) -> Tensor:
    """The gate in PyTorch, in fp32."""
    inner = up = products.float()
    if gate.layout == "interleaved":
        inner, up = inner[..., ::2], up[..., 1::2]
    elif gate.layout == "halves":
        inner, up = inner.chunk(2, -1)
    if limit is not None:
        inner, up = inner.clamp(max=limit), up.clamp(-limit, limit)
    value = _capped(inner, gate.gate_cap)
    if gate.function == "relu2":
        value = value.relu().square()
    elif gate.function == "gelu_tanh":
        value = value * _sigmoid(math.sqrt(8 / math.pi) * inner * (1 + 0.044715 * inner * inner))
    else:
        value = value * _sigmoid(gate.alpha * inner)
    return (
        value if gate.layout == "ungated" else value * (_capped(up, gate.up_cap) + gate.up_offset)
    )


def _capped(values: Tensor, cap: float | None) -> Tensor:
    return cap * torch.tanh(values / cap) if cap else values


def _sigmoid(values: Tensor) -> Tensor:
    # On a CPU, the last bit of PyTorch's own depends on a value's place in the tensor.
    return (1 + torch.exp(-values)).reciprocal()
