"""Puts Octavo's kernels first in vLLM's choice, while it builds a model that Octavo may run."""

from typing import Any

import torch
from vllm import envs
from vllm.compilation.passes.pass_manager import PostGradPassManager
from vllm.model_executor.kernels.linear import (
    _get_linear_backend,
    _resolve_backend_kernels,
    fp8_scaled_mm_is_batch_invariant,
    init_nvfp4_linear_kernel,
)
from vllm.model_executor.kernels.linear.base import LinearKernelOracle
from vllm.model_executor.kernels.linear.nvfp4 import NvFp4LinearLayerConfig
from vllm.model_executor.layers.attention.mla_attention import _get_kv_b_proj_input_dtype
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe.oracle.int_wna16 import (
    WNA16MoEBackend,
    select_wna16_moe_backend,
)
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import (
    UnquantizedFusedMoEMethod,
)
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.quantization.base_config import resolve_quant_method
from vllm.model_executor.layers.quantization.online.requantization import (
    skip_checkpoint_backend_selection,
)
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.model_loader.reload.inplace import reload_weights_from_iterator
from vllm.model_executor.model_loader.utils import get_model_architecture, initialize_model
from vllm.platforms import current_platform

import octavo
from octavo import _native
from octavo._engines.indexer import offer_indexer
from octavo._engines.report import report
from octavo._engines.scope import (
    DeclinedError,
    building,
    declined,
    may_take_layers,
    why_not_platform,
)
from octavo._engines.vllm import VLLM, indexer
from octavo._engines.vllm.experts import MoeMethod
from octavo._engines.vllm.fusion import NormFusion
from octavo._engines.vllm.holder import held_layers
from octavo._engines.vllm.kernel import Kernel, has_kernel
from octavo._engines.vllm.kernels import BY_SCHEME, OctavoNvFp4
from octavo._engines.vllm.scope import why_not_engine, why_not_model

_configure_passes = PostGradPassManager.configure


def install() -> None:
    PostGradPassManager.configure = _add_passes
    VLLM.replace(initialize_model, _build_model)
    VLLM.replace(_resolve_backend_kernels, _candidates)
    VLLM.replace(init_nvfp4_linear_kernel, _nvfp4_kernel)
    VLLM.replace(resolve_quant_method, _method)
    VLLM.replace(select_wna16_moe_backend, _integer_experts_backend)
    VLLM.replace(fp8_scaled_mm_is_batch_invariant, _is_batch_invariant)
    VLLM.replace(_get_kv_b_proj_input_dtype, _latent_dtype)
    VLLM.replace(reload_weights_from_iterator, _update)


def cache_key(config: Any) -> str:
    """What decides which layers Octavo takes and how they are traced, beyond vLLM's own key."""
    return f"{octavo.__version__} cuda={_native.ops.has_cuda()} declined={why_not_engine(config)}"


def _build_model(vllm_config: Any, **options: Any) -> Any:
    if not VLLM.is_on(vllm_config.additional_config):
        return initialize_model(vllm_config, **options)
    model_config = options.get("model_config") or vllm_config.model_config
    model_class = options.get("model_class") or get_model_architecture(model_config)[0]
    why_not = (
        why_not_engine(vllm_config)
        or why_not_model(model_class)
        or why_not_platform(current_platform, model_config.dtype)
    )
    with building(why_not) as build:
        if build.is_outermost:
            offer_indexer(VLLM, model_config.hf_text_config, current_platform, indexer.take)
        model = initialize_model(vllm_config, **options)
    if build.is_outermost:
        layer_types = LinearBase, ParallelLMHead, RoutedExperts
        VLLM.logger.info(report(VLLM.name, model, layer_types, _is_taken, build.reasons))
    return model


def _add_passes(manager: Any, config: Any) -> None:
    """Octavo's comes last, so a norm that vLLM fuses with an all-reduce is left so."""
    _configure_passes(manager, config)
    if VLLM.is_on(config.additional_config):
        manager.add(NormFusion())


def _is_taken(layer: Any) -> bool:
    return isinstance(layer.quant_method, MoeMethod) or has_kernel(layer)


def _may_take(scheme: str) -> bool:
    if not may_take_layers() or LinearKernelOracle.maybe_skip_for_requantization_source():
        return False
    if (backend := _get_linear_backend(quantization=scheme)) != "auto":
        declined(f"the linear back end for {scheme} is set to {backend}")
    elif scheme not in BY_SCHEME:
        declined(f"Octavo has no kernel for {scheme}")
    elif BY_SCHEME[scheme].__name__ in envs.VLLM_DISABLED_KERNELS:
        declined(f"VLLM_DISABLED_KERNELS names {BY_SCHEME[scheme].__name__}")
    else:
        return True
    return False


def _candidates(kernels: list[type], *rest: Any, quantization: str, **options: Any) -> list[type]:
    stock: list[type] = _resolve_backend_kernels(
        kernels, *rest, quantization=quantization, **options
    )
    return [BY_SCHEME[quantization], *stock] if _may_take(quantization) else stock


def _nvfp4_kernel(use_a16: bool = False, act_dtype: torch.dtype | None = None) -> Any:
    """On most GPUs vLLM picks this format's kernel without a list of candidates."""
    if _may_take("nvfp4_w4a16" if use_a16 else "nvfp4_w4a4"):
        return OctavoNvFp4(NvFp4LinearLayerConfig(act_dtype=act_dtype))
    return init_nvfp4_linear_kernel(use_a16, act_dtype)


def _method(quant_config: Any, layer: Any, prefix: str) -> Any:
    """An MoE layer's method is first made with no kernel, and made again if Octavo declines it."""
    if isinstance(layer, RoutedExperts) and may_take_layers():
        with skip_checkpoint_backend_selection():
            method = resolve_quant_method(quant_config, layer, prefix)
        if method is not None and not isinstance(method, UnquantizedFusedMoEMethod):
            try:
                MoeMethod.take(method)
                return method
            except DeclinedError as reason:
                declined(str(reason))
    return resolve_quant_method(quant_config, layer, prefix)


def _integer_experts_backend(*arguments: Any, **options: Any) -> tuple[Any, type]:
    """compressed-tensors' method admits a scale for each channel only if its kernel is Marlin."""
    backend, kernel = select_wna16_moe_backend(*arguments, **options)
    is_per_channel = getattr(options.get("quant_config"), "strategy", None) == "channel"
    if backend == WNA16MoEBackend.NONE and is_per_channel and may_take_layers():
        return WNA16MoEBackend.MARLIN, kernel
    return backend, kernel


def _is_batch_invariant(kernel: Any) -> bool:
    return isinstance(kernel, Kernel) or bool(fp8_scaled_mm_is_batch_invariant(kernel))


def _latent_dtype(kv_b_proj: torch.nn.Module, use_fp8_prefill: bool) -> Any:
    """Latent attention would cast this layer's inputs to the type of its codes."""
    for layer in held_layers(kv_b_proj):  # LoRA wraps it.
        return layer.params_dtype
    return _get_kv_b_proj_input_dtype(kv_b_proj, use_fp8_prefill)


def _update(
    vllm_config: Any,
    model: torch.nn.Module,
    weights_iterator: Any,
    is_checkpoint_format: bool,
    **options: Any,
) -> None:
    if not is_checkpoint_format and held_layers(model):
        raise ValueError("is_checkpoint_format: expected True, as Octavo has layouts of its own")
    reload_weights_from_iterator(
        vllm_config, model, weights_iterator, is_checkpoint_format, **options
    )
