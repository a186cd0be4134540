"""From the method and scheme that SGLang chose for an MoE layer to the layouts of its stacks."""

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.layers.quantization.awq.schemes import AWQMoEScheme
from sglang.srt.layers.quantization.compressed_tensors.schemes import (
    CompressedTensorsW4A16Mxfp4MoE,
    CompressedTensorsW4A16Nvfp4MoE,
    CompressedTensorsW8A8Fp8MoE,
    CompressedTensorsWNA16MoE,
)
from sglang.srt.layers.quantization.fp8 import Fp8MoEMethod
from sglang.srt.layers.quantization.gptq.schemes import GPTQMarlinMoEScheme
from sglang.srt.layers.quantization.modelopt_quant import (
    ModelOptFp8MoEMethod,
    ModelOptNvFp4FusedMoEMethod,
)

from octavo._engines.layouts import (
    E2m1,
    EightBit,
    Layout,
    PackedIntegers,
    awq_layout,
    compressed_nvfp4_layout,
    modelopt_nvfp4_layout,
)
from octavo._engines.scope import (
    DeclinedError,
    check_integers,
    check_nvfp4_groups,
    check_rows,
    checked_groups,
)


def layouts_of(layer: Any) -> list[Layout]:
    scheme = layer.scheme or layer.quant_method
    if type(scheme) not in _LAYOUTS:  # A subclass may store its weights in another way.
        raise DeclinedError(f"Octavo does not read the weights of {type(scheme).__name__}")
    layouts = []
    for stack, cols in (
        ("w13_", layer.hidden_size),
        ("w2_", layer.intermediate_size_per_partition),
    ):
        layouts.append(layout := _LAYOUTS[type(scheme)](layer, scheme, stack, cols))
        check_rows(layout.format, cols)
    return layouts


def _fp8(layer: Any, scheme: Any, stack: str, cols: int) -> Layout:
    """Where a shard cuts a block, the loader repeats each scale over smaller blocks."""
    if layer.w13_weight.dtype != torch.float8_e4m3fn:
        raise DeclinedError("these experts are not FP8 as SGLang loads them")
    block = getattr(scheme, "weight_block_size", None)
    if stack == "w2_":
        block = getattr(scheme, "w2_weight_block_size", None) or block
    scales = "weight_scale_inv" if hasattr(layer, "w2_weight_scale_inv") else "weight_scale"
    return EightBit("fp8", "fp8", f"{stack}weight", stack + scales, block and tuple(block))


def _compressed_integers(layer: Any, scheme: Any, stack: str, cols: int) -> Layout:
    size = _group_size(scheme.num_bits, scheme.group_size, cols, scheme.sym, scheme.actorder)
    return PackedIntegers(
        f"int{scheme.num_bits}", "none", f"{stack}weight_packed", f"{stack}weight_scale", size,
        is_transposed=True,
    )  # fmt: skip


def _gptq(layer: Any, scheme: Any, stack: str, cols: int) -> Layout:
    config = scheme.quant_config
    order = "group" if config.desc_act else None
    size = _group_size(config.weight_bits, config.group_size, cols, config.is_sym, order)
    return PackedIntegers(
        f"int{config.weight_bits}", "none", f"{stack}qweight", f"{stack}scales", size,
        is_transposed=True, unused=(f"{stack}qzeros",),
    )  # fmt: skip


def _awq(layer: Any, scheme: Any, stack: str, cols: int) -> Layout:
    size = checked_groups(scheme.quant_config.group_size, cols)
    return awq_layout(size, stack)


def _mxfp4(layer: Any, scheme: Any, stack: str, cols: int) -> Layout:
    return E2m1("mxfp4", "none", f"{stack}weight_packed", f"{stack}weight_scale")


def _compressed_nvfp4(layer: Any, scheme: Any, stack: str, cols: int) -> Layout:
    checked_groups(scheme.group_size, cols)
    return compressed_nvfp4_layout(stack)


def _modelopt_nvfp4(layer: Any, scheme: Any, stack: str, cols: int) -> Layout:
    if not scheme.quant_config.is_checkpoint_nvfp4_serialized:
        raise DeclinedError("SGLang quantises these weights as it loads them")
    check_nvfp4_groups(scheme.quant_config.group_size)
    checked_groups(scheme.quant_config.group_size, cols)
    return modelopt_nvfp4_layout(stack)


def _group_size(bits: int, size: int, cols: int, is_symmetric: bool, order: Any) -> int | None:
    """A static order needs no gather, as its columns are stored where they belong."""
    check_integers(bits, has_zeros=False)
    if not is_symmetric:
        raise DeclinedError("Octavo takes experts' zeros from SGLang only in AWQ")
    if order not in (None, "static"):
        raise DeclinedError("experts with act-order have no fused kernel")
    return checked_groups(size, cols)


_LAYOUTS: dict[type, Callable[[Any, Any, str, int], Layout]] = {
    Fp8MoEMethod: _fp8,
    ModelOptFp8MoEMethod: _fp8,
    CompressedTensorsW8A8Fp8MoE: _fp8,
    CompressedTensorsWNA16MoE: _compressed_integers,
    GPTQMarlinMoEScheme: _gptq,
    AWQMoEScheme: _awq,
    CompressedTensorsW4A16Mxfp4MoE: _mxfp4,
    CompressedTensorsW4A16Nvfp4MoE: _compressed_nvfp4,
    ModelOptNvFp4FusedMoEMethod: _modelopt_nvfp4,
}
