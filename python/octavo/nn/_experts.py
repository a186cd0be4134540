"""Mixture-of-experts layers, called as transformers calls its own."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from octavo._arguments import Block
from octavo._moe.call import Activation, Call
from octavo._moe.gate import Gate
from octavo._moe.layer import moe
from octavo._moe.steps import moe_in_steps
from octavo._operands import InputFormat
from octavo._quantize import QuantizedTensor
from octavo._regrid import BlockScaled
from octavo._weight import Weight
from octavo.nn._codes import Codes
from octavo.nn._frozen import Device, FrozenModule, blank_fp8
from octavo.nn._gradients import refusing_gradients


class QuantizedExperts(FrozenModule):
    """Experts over two `Weight` stacks in any format, whose memory it shares.

    Its state dict has `gate_up_proj` and `down_proj`, each with the suffixes of `QuantizedLinear`.

    Args:
        gate_up: `[E, 2 * I, H]`. With no gate it is `[E, I, H]`, is stored as `up_proj`, and needs
            an activation.
        down: `[E, H, I]`.
        limit, first_expert, input_format: As in `octavo.moe`.
        activation: Takes the place of `silu(gate) * up`, at some cost in speed.
    """

    gate_up_proj, up_proj, down_proj = Codes(), Codes(), Codes()

    def __init__(
        self,
        gate_up: BlockScaled,
        down: BlockScaled,
        *,
        limit: float | None = None,
        first_expert: int = 0,
        activation: Activation | None = None,
        input_format: InputFormat | None = None,
    ) -> None:
        super().__init__(input_format, gate_up=gate_up, down=down)
        if len(down.shape) != 3:
            raise ValueError(f"down: expected 3 axes, got shape {list(down.shape)}")
        experts, hidden, width = down.shape
        if gate_up.shape not in ((experts, 2 * width, hidden), (experts, width, hidden)):
            raise ValueError(
                f"gate_up: expected shape {[experts, 2 * width, hidden]}, got {list(gate_up.shape)}"
            )
        self.gated = gate_up.shape[1] == 2 * width
        if activation is None and not self.gated:
            raise ValueError("activation: expected one for experts with no gate, got None")
        if activation is not None and limit is not None:
            raise ValueError(f"limit: expected None beside an activation, got {limit}")
        self.num_experts, self.first_expert = experts, first_expert
        self.limit, self.activation = limit, activation
        weights = {"gate_up_proj" if self.gated else "up_proj": gate_up, "down_proj": down}
        self._blocks = {name: each.block for name, each in weights.items()}
        self._formats = {
            name: each.format for name, each in weights.items() if isinstance(each, Weight)
        }
        for name, weight in weights.items():
            self._register(name, weight)

    @property
    def quantized(self) -> tuple[BlockScaled, BlockScaled]:
        """`gate_up` and `down`."""
        gate_up, down = (self._stack(name) for name in self._blocks)
        return gate_up, down

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        if self.activation is None:
            result = moe(
                hidden_states, top_k_index, top_k_weights, *self.quantized,
                limit=self.limit, first_expert=self.first_expert, input_format=self.input_format,
            )  # fmt: skip
        else:
            call = Call(
                hidden_states, top_k_index, top_k_weights, *self.quantized,
                Gate(layout="halves" if self.gated else "ungated"), None, *self._biases(),
                self.first_expert, input_format=self.input_format,
            )  # fmt: skip
            result = moe_in_steps(call, self.activation, None)
        return refusing_gradients(result, hidden_states, top_k_weights)

    def extra_repr(self) -> str:
        down = self._stack("down_proj")
        (experts, hidden, width), format = down.shape, self._formats.get("down_proj", "fp8")
        settings = f"block={down.block}, input_format={self.input_format}"
        return f"{experts} of {hidden} -> {width} -> {hidden}, {format}, {settings}"

    def _biases(self) -> tuple[Tensor | None, Tensor | None]:
        return None, None

    def _lay_out(self) -> None:
        for name in self._blocks:
            self._register(name, self._stack(name))

    def _stack(self, name: str) -> BlockScaled:
        if name in self._layouts:
            return self._repacked(name)
        codes, scales = self._codes(name), getattr(self, f"{name}_scale")
        return Weight(self._formats[name], codes, scales, self._blocks[name], check=False)


class Fp8Experts(QuantizedExperts):
    """Holds `gate_up_proj` and `down_proj`, each with its `_scale_inv`. They start as zeros.

    Args:
        gated: If not, `up_proj` takes the place of `gate_up_proj`, and needs an activation.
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
        limit: float | None = None,
        first_expert: int = 0,
        activation: Activation | None = None,
        gated: bool = True,
        input_format: InputFormat | None = None,
        device: Device = None,
    ) -> None:
        super().__init__(
            blank_fp8((num_experts, (1 + gated) * intermediate_size, hidden_size), block, device),
            blank_fp8((num_experts, hidden_size, intermediate_size), block, device),
            limit=limit, first_expert=first_expert, activation=activation,
            input_format=input_format,
        )  # fmt: skip

    @staticmethod
    def from_quantized(
        gate_up: QuantizedTensor,
        down: QuantizedTensor,
        *,
        limit: float | None = None,
        first_expert: int = 0,
        activation: Activation | None = None,
        input_format: InputFormat | None = None,
    ) -> Fp8Experts:
        """Shares the weights' memory. `gate_up` is `[E, 2 * I, H]`, or `[E, I, H]` with no gate."""
        layer = Fp8Experts.__new__(Fp8Experts)  # Its constructor would make blank weights.
        QuantizedExperts.__init__(
            layer, gate_up, down, limit=limit, first_expert=first_expert, activation=activation,
            input_format=input_format,
        )  # fmt: skip
        return layer

    def _stack(self, name: str) -> QuantizedTensor:
        scales = getattr(self, f"{name}_scale_inv")
        return QuantizedTensor(self._codes(name), scales, self._blocks[name])


def experts_of(gate_up: BlockScaled, down: BlockScaled, **options: Any) -> QuantizedExperts:
    """The layer for this type of weight."""
    if isinstance(gate_up, QuantizedTensor) and isinstance(down, QuantizedTensor):
        return Fp8Experts.from_quantized(gate_up, down, **options)
    return QuantizedExperts(gate_up, down, **options)


class BiasedExperts(QuantizedExperts):
    """Adds a bias to each expert's two products. Each is `[E, N]`, and is saved as `_bias`."""

    def __init__(
        self, gate_up: BlockScaled, down: BlockScaled, biases: Sequence[Tensor], **options: Any
    ) -> None:
        gate_up, down = (
            Weight("fp8", x.codes, x.scales, x.block) if isinstance(x, QuantizedTensor) else x
            for x in (gate_up, down)
        )
        super().__init__(gate_up, down, **options)
        for name, bias in zip(self._blocks, biases, strict=True):
            self.register_parameter(f"{name}_bias", torch.nn.Parameter(bias, requires_grad=False))

    def _biases(self) -> tuple[Tensor | None, Tensor | None]:
        gate_up, down = self.parameters(recurse=False)
        return gate_up, down


class LoopedExperts(torch.nn.ModuleList):
    """Experts that run one by one, for weights that no grouped kernel takes.

    It waits for the device. Each expert has `up_proj` and `down_proj`, and perhaps `gate_proj`
    before them.
    """

    def __init__(
        self, experts: Sequence[Mapping[str, torch.nn.Module]], activation: Activation
    ) -> None:
        super().__init__(torch.nn.ModuleDict(layers) for layers in experts)
        self._activation = (activation,)  # A module would join the list.

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        total = torch.zeros_like(hidden_states, dtype=torch.float32)
        for expert in top_k_index.unique().tolist():
            if not 0 <= expert < len(self):
                continue
            *firsts, down = self[expert].children()
            tokens, choices = torch.where(top_k_index == expert)
            hidden = torch.cat([layer(hidden_states[tokens]) for layer in firsts], -1)
            weights = top_k_weights[tokens, choices, None].float()
            total.index_add_(0, tokens, down(self._activation[0](hidden)) * weights)
        return total.to(hidden_states.dtype)
