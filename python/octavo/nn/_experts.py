"""Mixture-of-experts layers, called as transformers calls its own."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from octavo._arguments import Block, resolve_block
from octavo._grouped import grouped_matmul, moe
from octavo._quantize import QuantizedTensor, quantize, unpack
from octavo.nn._frozen import FP8, Device, FrozenModule, blank_scales

Activation = Callable[[Tensor], Tensor]


class Fp8Experts(FrozenModule):
    """Holds `gate_up_proj` and `down_proj`, each with its `_scale_inv`. They start as zeros.

    Args:
        limit, first_expert: As in `octavo.moe`.
        activation: Takes the place of `silu(gate) * up`, at some cost in speed.
        gated: If not, `up_proj` takes the place of `gate_up_proj`, and needs an activation.
    """

    down_proj: Tensor
    down_proj_scale_inv: Tensor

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
        device: Device = None,
    ) -> None:
        if activation is None and not gated:
            raise ValueError("activation: expected one for experts with no gate, got None")
        if activation is not None and limit is not None:
            raise ValueError(f"limit: expected None beside an activation, got {limit}")
        super().__init__()
        self.num_experts, self.first_expert = num_experts, first_expert
        self.limit, self.activation, self.gated = limit, activation, gated
        first = "gate_up_proj" if gated else "up_proj"
        shapes = {
            first: (num_experts, (1 + gated) * intermediate_size, hidden_size),
            "down_proj": (num_experts, hidden_size, intermediate_size),
        }
        self._blocks = {name: resolve_block(block, shape) for name, shape in shapes.items()}
        for name, shape in shapes.items():
            codes = torch.zeros(shape, dtype=FP8, device=device)
            self.register_buffer(name, codes)
            self.register_buffer(f"{name}_scale_inv", blank_scales(codes, self._blocks[name]))

    @staticmethod
    def from_quantized(
        gate_up: QuantizedTensor,
        down: QuantizedTensor,
        *,
        limit: float | None = None,
        first_expert: int = 0,
        activation: Activation | None = None,
    ) -> Fp8Experts:
        """Shares the weights' memory. `gate_up` is `[E, 2 * I, H]`, or `[E, I, H]` with no gate."""
        first, second = unpack("gate_up", gate_up)[0].shape, unpack("down", down)[0].shape
        if len(second) != 3:
            raise ValueError(f"down: expected 3 axes, got shape {list(second)}")
        experts, hidden, width = second
        if first not in ((experts, 2 * width, hidden), (experts, width, hidden)):
            raise ValueError(
                f"gate_up: expected shape {[experts, 2 * width, hidden]}, got {list(first)}"
            )
        layer = Fp8Experts(
            *second, limit=limit, first_expert=first_expert, activation=activation,
            gated=first[1] == 2 * width, device="meta",
        )  # fmt: skip
        for name, weight in zip(layer._blocks, (gate_up, down), strict=True):
            setattr(layer, name, weight.codes)
            setattr(layer, f"{name}_scale_inv", weight.scales)
            layer._blocks[name] = weight.block
        return layer

    @property
    def quantized(self) -> tuple[QuantizedTensor, QuantizedTensor]:
        """`gate_up` and `down`."""
        gate_up, down = (
            QuantizedTensor(getattr(self, name), getattr(self, f"{name}_scale_inv"), block)
            for name, block in self._blocks.items()
        )
        return gate_up, down

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        if self.activation is None:
            return moe(
                hidden_states, top_k_index, top_k_weights, *self.quantized,
                limit=self.limit, first_expert=self.first_expert,
            )  # fmt: skip
        gate_up, down = self.quantized
        x = hidden_states.reshape(-1, hidden_states.shape[-1])
        ids, order = (top_k_index.flatten().long() - self.first_expert).sort(stable=True)
        offsets = torch.searchsorted(ids, torch.arange(self.num_experts + 1, device=x.device))

        def multiply(rows: Tensor, weight: QuantizedTensor) -> Tensor:
            return grouped_matmul(
                quantize(rows, weight.block[1]), weight, offsets=offsets, out_dtype=x.dtype
            )

        products = multiply(
            self.activation(multiply(x[order // top_k_index.shape[-1]], gate_up)), down
        )
        # Other experts' rows were never written.
        local = (ids >= 0) & (ids < self.num_experts)
        weighted = (products * top_k_weights.flatten()[order, None].float()).where(
            local[:, None], 0
        )
        in_place = weighted[order.argsort()].view(*top_k_index.shape, x.shape[1])
        return in_place.sum(-2).to(x.dtype)

    def extra_repr(self) -> str:
        experts, hidden, width = self.down_proj.shape
        return f"{experts} of {hidden} -> {width} -> {hidden}, block={self._blocks['down_proj']}"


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
