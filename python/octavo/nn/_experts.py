"""Mixture-of-experts layers, called as transformers calls its own."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from octavo._arguments import FLOATS, Block, check_tensor, check_tensors
from octavo._int4.weight import Int4Weight
from octavo._moe.call import Activation, Call
from octavo._moe.gate import Gate, check_gate
from octavo._moe.layer import moe
from octavo._moe.steps import moe_in_steps
from octavo._operands import AnyWeight, InputFormat
from octavo._quantize import QuantizedTensor
from octavo._weight import Weight
from octavo.nn._codes import Codes
from octavo.nn._frozen import Device, FrozenModule, blank_fp8
from octavo.nn._gradients import refusing_gradients


class QuantizedExperts(FrozenModule):
    """Experts over two `Weight` stacks in any format, whose memory it shares.

    Its state dict has `gate_up_proj` and `down_proj`, each with the suffixes of `QuantizedLinear`
    and any `_bias`.

    Args:
        gate_up: `[E, 2 * I, H]`. With no gate it is `[E, I, H]`, and is stored as `up_proj`.
        down: `[E, H, I]`.
        gate, limit, gate_up_bias, down_bias, first_expert, input_format: As in `octavo.moe`.
        activation: Takes the gate's place, at some cost in speed. `gate` may still give a layout.
    """

    gate_up_proj, up_proj, down_proj = Codes(), Codes(), Codes()

    def __init__(
        self,
        gate_up: AnyWeight,
        down: AnyWeight,
        *,
        gate: Gate | None = None,
        limit: float | None = None,
        gate_up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        first_expert: int = 0,
        activation: Activation | None = None,
        input_format: InputFormat | None = None,
    ) -> None:
        super().__init__(input_format, gate_up=gate_up, down=down)
        self.gate = _checked_gate(gate, activation, gate_up, down)
        if activation is not None and limit is not None:
            raise ValueError(f"limit: expected None beside an activation, got {limit}")
        self.gated = self.gate.layout != "ungated"
        self.num_experts, self.first_expert = down.shape[0], first_expert
        self.limit, self.activation = limit, activation
        self._names = "gate_up_proj" if self.gated else "up_proj", "down_proj"
        biases = (
            _frozen("gate_up_bias", gate_up_bias, gate_up),
            _frozen("down_bias", down_bias, down),
        )
        self._forms: dict[str, Any] = {}
        for name, weight, bias in zip(self._names, (gate_up, down), biases, strict=True):
            self._hold(name, weight)
            self.register_parameter(f"{name}_bias", bias)

    @property
    def quantized(self) -> tuple[AnyWeight, AnyWeight]:
        """`gate_up` and `down`."""
        gate_up, down = (self._stack(name) for name in self._names)
        return gate_up, down

    @property
    def biases(self) -> tuple[Tensor | None, Tensor | None]:
        """Those of `gate_up` and `down`."""
        gate_up, down = (getattr(self, f"{name}_bias") for name in self._names)
        return gate_up, down

    def forward(
        self,
        hidden_states: Tensor,
        top_k_index: Tensor,
        top_k_weights: Tensor,
        *,
        out_dtype: torch.dtype | None = None,
    ) -> Tensor:
        operands = hidden_states, top_k_index, top_k_weights, *self.quantized
        gate_up_bias, down_bias = self.biases
        options: dict[str, Any] = {
            "gate": self.gate,
            "limit": self.limit,
            "gate_up_bias": gate_up_bias,
            "down_bias": down_bias,
            "first_expert": self.first_expert,
            "input_format": self.input_format,
        }
        if self.activation is None:
            result = moe(*operands, **options, out_dtype=out_dtype)
        else:
            result = moe_in_steps(Call(*operands, **options), self.activation, out_dtype)
        return refusing_gradients(result, hidden_states, top_k_weights)

    def extra_repr(self) -> str:
        experts, hidden, width = self._stack("down_proj").shape
        settings = f"{self._describe('down_proj')}, input_format={self.input_format}"
        return f"{experts} of {hidden} -> {width} -> {hidden}, {settings}"

    def _describe(self, name: str) -> str:
        format, block = self._forms[name]
        return f"{format}, block={block}"

    def _hold(self, name: str, weight: AnyWeight) -> None:
        assert not isinstance(weight, Int4Weight)
        self._forms[name] = weight.format if isinstance(weight, Weight) else "fp8", weight.block
        self._register(name, weight)

    def _lay_out(self) -> None:
        for name in self._names:
            self._hold(name, self._stack(name))

    def _stack(self, name: str) -> AnyWeight:
        if name in self._layouts:
            return self._repacked(name)
        format, block = self._forms[name]
        return Weight(format, self._codes(name), getattr(self, f"{name}_scale"), block, check=False)


class Fp8Experts(QuantizedExperts):
    """Holds `gate_up_proj` and `down_proj`, each with its `_scale_inv`. They start as zeros.

    Args:
        gated: If not, or if `gate` is ungated, `up_proj` takes the place of `gate_up_proj`.
        bias: Whether both have a `_bias`, of type `dtype`.
    """

    _WEIGHT_TYPE = QuantizedTensor, "a QuantizedTensor, as octavo.quantize returns"

    down_proj_scale_inv: Tensor
    quantized: tuple[QuantizedTensor, QuantizedTensor]

    def __init__(
        self,
        num_experts: int,
        hidden_size: int,
        intermediate_size: int,
        *,
        block: Block = (128, 128),
        gate: Gate | None = None,
        limit: float | None = None,
        first_expert: int = 0,
        activation: Activation | None = None,
        gated: bool = True,
        bias: bool = False,
        input_format: InputFormat | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        gated = gated and not (isinstance(gate, Gate) and gate.layout == "ungated")
        rows = (1 + gated) * intermediate_size
        gate_up_bias, down_bias = (
            torch.zeros(num_experts, n, device=device, dtype=dtype) if bias else None
            for n in (rows, hidden_size)
        )
        super().__init__(
            blank_fp8((num_experts, rows, hidden_size), block, device),
            blank_fp8((num_experts, hidden_size, intermediate_size), block, device),
            gate=gate, limit=limit, gate_up_bias=gate_up_bias, down_bias=down_bias,
            first_expert=first_expert, activation=activation, input_format=input_format,
        )  # fmt: skip

    @staticmethod
    def from_quantized(
        gate_up: QuantizedTensor,
        down: QuantizedTensor,
        *,
        gate: Gate | None = None,
        limit: float | None = None,
        gate_up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        first_expert: int = 0,
        activation: Activation | None = None,
        input_format: InputFormat | None = None,
    ) -> Fp8Experts:
        """Shares the weights' memory. The arguments are those of `QuantizedExperts`."""
        layer = Fp8Experts.__new__(Fp8Experts)  # Its constructor would make blank weights.
        QuantizedExperts.__init__(
            layer, gate_up, down, gate=gate, limit=limit, gate_up_bias=gate_up_bias,
            down_bias=down_bias, first_expert=first_expert, activation=activation,
            input_format=input_format,
        )  # fmt: skip
        return layer

    def _stack(self, name: str) -> QuantizedTensor:
        _, block = self._forms[name]
        return QuantizedTensor(self._codes(name), getattr(self, f"{name}_scale_inv"), block)


def _checked_gate(
    gate: Gate | None, activation: Activation | None, gate_up: AnyWeight, down: AnyWeight
) -> Gate:
    """Without one, the shapes say whether there is a gate."""
    if len(down.shape) != 3:
        raise ValueError(f"down: expected 3 axes, got shape {list(down.shape)}")
    experts, hidden, width = down.shape
    if gate is None:
        is_ungated = width > 0 and gate_up.shape == (experts, width, hidden)
        if is_ungated and activation is None:
            raise ValueError("activation: expected one, or a gate, for ungated experts, got None")
        gate = Gate(layout="ungated" if is_ungated else "halves")
    check_gate(gate)
    if activation is not None and gate != Gate(layout=gate.layout):
        raise ValueError(f"gate: expected only a layout beside an activation, got {gate}")
    shape = [experts, width if gate.layout == "ungated" else 2 * width, hidden]
    if list(gate_up.shape) != shape:
        raise ValueError(f"gate_up: expected shape {shape}, got {list(gate_up.shape)}")
    return gate


def _frozen(name: str, bias: Tensor | None, weight: AnyWeight) -> torch.nn.Parameter | None:
    if bias is None:
        return None
    check_tensors(**{name: bias})
    check_tensor(name, bias, list(weight.shape[:2]), FLOATS)
    return torch.nn.Parameter(bias.detach(), requires_grad=False)
