"""Octavo's method for vLLM's MoE layers, and its part of vLLM's modular kernel."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe.config import (
    FUSED_MOE_UNQUANTIZED_CONFIG,
    FusedMoEConfig,
)
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.modular_kernel import (
    FusedMoEActivationFormat,
    FusedMoEExpertsModular,
    RouterWeightApplication,
)
from vllm.model_executor.layers.fused_moe.oracle.base import make_moe_kernel
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import TopKWeightAndReduceNoOP

from octavo._engines.scope import DeclinedError
from octavo._engines.vllm.gates import gate_of
from octavo._engines.vllm.holder import Holder
from octavo._engines.vllm.scope import load_formats
from octavo._engines.vllm.stacks import STACKS, layouts_of, padded_width
from octavo._moe.layer import moe
from octavo._operands import InputFormat
from octavo._weight import Weight


@dataclass(frozen=True)
class Projection:
    """It passes through the modular kernel for a weight, of which that reads only the shape."""

    weight: Weight
    bias: Tensor | None

    @property
    def shape(self) -> torch.Size:
        return self.weight.shape


class OctavoExperts(FusedMoEExpertsModular):  # type: ignore[misc]
    """The kernel's other part exchanges tokens between ranks, as it does for vLLM's own experts."""

    expects_unquantized_inputs = True
    # vLLM asks these only when it chooses the kernel itself.
    _supports_activation = _supports_current_device = _supports_no_act_and_mul = None
    _supports_parallel_config = _supports_quant_scheme = None

    def __init__(self, moe_config: Any, quant_config: Any, input_format: InputFormat) -> None:
        super().__init__(moe_config, quant_config)
        self.gate, self.limit = gate_of(moe_config)
        self.input_format, self.batch_invariant = input_format, bool(envs.VLLM_BATCH_INVARIANT)

    @staticmethod
    def activation_format() -> Any:
        return FusedMoEActivationFormat.Standard

    def router_weight_application(self) -> Any:
        return RouterWeightApplication.GEMM1

    def finalize_weight_and_reduce_impl(self) -> Any:
        return TopKWeightAndReduceNoOP()

    def workspace_shapes(self, m: int, n: int, k: int, *_: object) -> tuple[tuple[int, ...], ...]:
        """Two workspaces, which Octavo does not use, and the result."""
        return (0,), (0,), (m, k)

    def apply(
        self, *, output: Tensor, hidden_states: Tensor, w1: Projection, w2: Projection,
        topk_weights: Tensor, topk_ids: Tensor, expert_map: Tensor | None,
        apply_router_weight_on_input: bool, **_: object,
    ) -> None:  # fmt: skip
        moe(
            hidden_states, topk_ids, topk_weights, w1.weight, w2.weight, out=output,
            gate=self.gate, limit=self.limit, gate_up_bias=w1.bias, down_bias=w2.bias,
            expert_map=expert_map, weights_on_input=apply_router_weight_on_input,
            input_format=self.input_format, batch_invariant=self.batch_invariant,
        )  # fmt: skip


class MoeMethod(FusedMoEMethodBase):  # type: ignore[misc]
    """It is mixed into the method that vLLM chose, which still makes the layer's parameters."""

    may_be_dummy: bool
    supports_pre_processed_weights = False

    @staticmethod
    def take(method: Any) -> None:
        """Raises `DeclinedError` if vLLM must run the layer."""
        _check_settings(method.moe)
        method.layouts, method.experts_cls = layouts_of(method), OctavoExperts
        method.holders = list(map(Holder, (each.codes for each in method.layouts), STACKS))
        method.may_be_dummy = "dummy" in load_formats(get_current_vllm_config())
        method.__class__ = _mixed_into(method.__class__)

    def maybe_roundup_sizes(self, hidden_size: int, *_: object) -> tuple[int, int]:
        return hidden_size, padded_width(self)

    def get_fused_moe_quant_config(self, layer: Any) -> Any:
        return FUSED_MOE_UNQUANTIZED_CONFIG  # vLLM has nothing to quantise.

    def process_weights_after_loading(self, layer: Any) -> None:
        for layout, holder in zip(self.layouts, self.holders, strict=True):
            if self.may_be_dummy:
                layout.tame(layer)
            holder.hold(layer, layout.read(layer), layout.spent[1:])
        self.may_be_dummy = False
        self.moe_kernel = make_moe_kernel(
            self.get_fused_moe_quant_config(layer), self.moe, OctavoExperts,
            experts_kwargs={"input_format": self.layouts[0].input_format},
        )  # fmt: skip

    def apply(
        self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **shared: object
    ) -> Any:
        gate_up, down = (
            Projection(holder.weight(layer), self._bias(layer, f"{stack}bias"))
            for holder, stack in zip(self.holders, STACKS, strict=True)
        )
        return self.moe_kernel.apply(
            x, gate_up, down, topk_weights, topk_ids, layer.activation, layer.global_num_experts,
            layer.expert_map, layer.apply_router_weight_on_input, **shared,
        )  # fmt: skip

    def _bias(self, layer: Any, name: str) -> Tensor | None:
        """GPTQ's method makes biases whether or not the model has any."""
        is_real = self.moe.has_bias or name in layer._loaded_expert_biases
        return getattr(layer, name, None) if is_real else None


@functools.cache
def _mixed_into(stock: type) -> type:
    """It keeps the name, by which vLLM's loaders tell one format from another."""
    return type(stock.__name__, (MoeMethod, stock), {})


def _check_settings(config: FusedMoEConfig) -> None:
    gate_of(config)  # It declines a gate that Octavo lacks.
    parallel = config.moe_parallel_config
    if config.moe_backend != "auto":
        raise DeclinedError(f"the MoE back end is set to {config.moe_backend}")
    if config.is_lora_enabled:
        raise DeclinedError("LoRA needs the values between an expert's two products")
    if parallel.enable_eplb:
        raise DeclinedError("Octavo's experts cannot be moved between ranks")
    is_exchanged = parallel.use_all2all_kernels or parallel.use_passthrough_all2all
    if is_exchanged and not parallel.use_ag_rs_all2all_kernels:
        raise DeclinedError(f"Octavo's experts do not take tokens from {parallel.all2all_backend}")
