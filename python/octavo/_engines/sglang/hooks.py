"""Gives each layer to Octavo as it is made, while SGLang builds a model that Octavo may run.

That is after SGLang's own method has made the layer's parameters, so its loaders fill and shard
them. It is before the model chooses fused kernels by the method's class, so it chooses none.
"""

import functools
from collections.abc import Callable
from typing import Any

from sglang.srt.configs.load_config import LoadFormat
from sglang.srt.layers.linear import (
    ColumnParallelLinear,
    LinearBase,
    ReplicatedLinear,
    RowParallelLinear,
)
from sglang.srt.layers.moe.fused_moe_triton import FusedMoE
from sglang.srt.layers.quantization.unquant import (
    UnquantizedFusedMoEMethod,
    UnquantizedLinearMethod,
)
from sglang.srt.layers.vocab_parallel_embedding import ParallelLMHead
from sglang.srt.model_loader.loader import _initialize_model
from sglang.srt.model_loader.utils import get_model_architecture
from sglang.srt.platforms import current_platform

from octavo._engines.indexer import offer_indexer
from octavo._engines.report import report
from octavo._engines.scope import (
    DeclinedError,
    building,
    declined,
    may_take_layers,
    why_not_platform,
)
from octavo._engines.sglang import SGLANG, indexer, updates
from octavo._engines.sglang.method import OctavoLinearMethod, OctavoMoeMethod, is_taken
from octavo._engines.sglang.schemes import layout_of
from octavo._engines.sglang.scope import why_not_engine, why_not_experts, why_not_model
from octavo._engines.sglang.stacks import layouts_of

_MAKERS = (
    (ColumnParallelLinear, ColumnParallelLinear._initialize_partition),
    (FusedMoE, FusedMoE.__init__),
    (ReplicatedLinear, ReplicatedLinear.__init__),
    (RowParallelLinear, RowParallelLinear.__init__),
)
_UNQUANTIZED = UnquantizedFusedMoEMethod, UnquantizedLinearMethod


def install() -> None:
    SGLANG.replace(_initialize_model, _build_model)
    for layer_class, make in _MAKERS:
        setattr(layer_class, make.__name__, _offering(make))
    updates.install()


def _build_model(model_config: Any, load_config: Any, *rest: Any, **options: Any) -> Any:
    if not getattr(load_config, "uses_octavo", False):
        return _initialize_model(model_config, load_config, *rest, **options)
    why_not = (
        why_not_engine(load_config)
        or why_not_model(get_model_architecture(model_config)[0])
        or why_not_platform(current_platform, model_config.dtype)
    )
    offer_indexer(SGLANG, model_config.hf_text_config, current_platform, indexer.take)
    with building(why_not) as build:
        model = _initialize_model(model_config, load_config, *rest, **options)
    for layer in filter(is_taken, model.modules()):
        layer.quant_method.is_dummy = load_config.load_format == LoadFormat.DUMMY
    layer_types = LinearBase, ParallelLMHead, FusedMoE
    SGLANG.logger.info(report(SGLANG.name, model, layer_types, is_taken, build.reasons))
    return model


def _offering(make: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(make)
    def making(layer: Any, *arguments: Any, **options: Any) -> None:
        if may_take_layers() and isinstance(layer, FusedMoE):
            # Otherwise compressed-tensors' MXFP4 gets gpt-oss's method, which drops its codes.
            options.setdefault("serves_fused_mxfp4", False)
        make(layer, *arguments, **options)
        if may_take_layers() and not isinstance(layer.quant_method, _UNQUANTIZED):
            try:
                _take(layer)
            except DeclinedError as reason:
                declined(str(reason))

    return making


def _take(layer: Any) -> None:
    if not isinstance(layer, FusedMoE):
        OctavoLinearMethod.take(layer, layout_of(layer))
    elif reason := why_not_experts(layer):
        raise DeclinedError(reason)
    else:
        OctavoMoeMethod.take(layer, layouts_of(layer))
