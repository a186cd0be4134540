"""Octavo's methods for SGLang's linear and MoE layers."""

from collections.abc import Sequence
from typing import Any

from sglang.srt.layers.moe.token_dispatcher.standard import StandardCombineInput
from sglang.srt.layers.quantization.base_config import FusedMoEMethodBase, LinearMethodBase
from sglang.srt.runtime_context import get_exec
from torch import Tensor

from octavo._engines.layouts import Layout
from octavo._engines.sglang.held import Held
from octavo._matmul import linear
from octavo._moe.layer import moe


class Method:
    """Each layer has one of its own."""

    is_dummy = False

    def __init__(self, layer: Any, layouts: Sequence[Layout]) -> None:
        self.quant_config = layer.quant_method.quant_config  # The loaders read its blocks.
        self.held = [Held(layer, layout) for layout in layouts]
        self.input_format = layouts[0].input_format
        self.batch_invariant = bool(get_exec().deterministic.enable_deterministic_inference)
        layer._weight_export_error = "Octavo holds these weights in a layout that nothing can load."

    def process_weights_after_loading(self, layer: Any) -> None:
        for each in self.held:
            each.repack(layer, self.is_dummy)

    def restore_weights_before_loading(self, layer: Any) -> None:
        for each in self.held:
            each.restore(layer)


class OctavoLinearMethod(Method, LinearMethodBase):  # type: ignore[misc]
    @staticmethod
    def take(layer: Any, layout: Layout) -> None:
        layer.quant_method, layer.scheme = OctavoLinearMethod(layer, [layout]), None
        if layout.scales == "weight_scale_inv":
            # SGLang's Llama seeks these scales under another name, and skips them if it finds none.
            scales = layer.weight_scale_inv
            layer.weight_scale = type(scales)(
                data=scales.data, input_dim=1, output_dim=0, weight_loader=scales.weight_loader
            )

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return self.apply_into(layer, x, None, bias)

    def apply_into(
        self, layer: Any, x: Tensor, output: Tensor | None, bias: Tensor | None = None
    ) -> Tensor:
        return linear(
            x, self.held[0].weight, bias, out=output,
            batch_invariant=self.batch_invariant, input_format=self.input_format,
        )  # fmt: skip


class OctavoMoeMethod(Method, FusedMoEMethodBase):  # type: ignore[misc]
    @staticmethod
    def take(layer: Any, layouts: Sequence[Layout]) -> None:
        layer.weight_load_method = layer.quant_method  # The loader tells formats apart by it.
        layer.quant_method = OctavoMoeMethod(layer, layouts)

    def apply(self, layer: Any, dispatch_output: Any) -> StandardCombineInput:
        """The dispatcher has made the ids local, with -1 for other ranks' experts."""
        x, choices = dispatch_output.hidden_states, dispatch_output.topk_output
        gate_up, down = (each.weight for each in self.held)
        result = moe(
            x, choices.topk_ids, choices.topk_weights, gate_up, down,
            out=x if layer.moe_runner_config.inplace else None,
            input_format=self.input_format, batch_invariant=self.batch_invariant,
        )  # fmt: skip
        return StandardCombineInput(hidden_states=result)


def is_taken(layer: Any) -> bool:
    return isinstance(getattr(layer, "quant_method", None), Method)
