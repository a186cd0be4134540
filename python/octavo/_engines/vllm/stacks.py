"""From the method that vLLM chose for an MoE layer to the layouts of its two stacks."""

import math
from collections.abc import Callable
from typing import Any

from vllm.model_executor.layers.quantization.auto_awq import AutoAWQMoEMethod
from vllm.model_executor.layers.quantization.auto_gptq import AutoGPTQMoEMethod
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
    compressed_tensors_moe_w4a4_mxfp4 as w4a4_mxfp4,
)
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
    compressed_tensors_moe_w4a4_nvfp4 as nvfp4,
)
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
    compressed_tensors_moe_w4a8_fp8 as w4a8_fp8,
)
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
    compressed_tensors_moe_w4a8_mxfp4 as w4a8_mxfp4,
)
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
    compressed_tensors_moe_w8a8_fp8 as fp8,
)
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
    compressed_tensors_moe_w8a8_int8 as int8,
)
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
    compressed_tensors_moe_w8a8_mxfp8 as mxfp8,
)
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
    compressed_tensors_moe_wna16 as integers,
)
from vllm.model_executor.layers.quantization.fp8 import Fp8MoEMethod
from vllm.model_executor.layers.quantization.modelopt import (
    ModelOptFp8MoEMethod,
    ModelOptMxFp8FusedMoE,
    ModelOptNvFp4FusedMoE,
)
from vllm.model_executor.layers.quantization.moe_wna16 import MoeWNA16Method
from vllm.model_executor.layers.quantization.mxfp4 import (
    GptOssMxfp4MoEMethod,
    PackedMxfp4MoEMethod,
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
from octavo._four_bit.stored import FORMATS

STACKS = ("w13_", "w2_")  # What the names of their parameters begin with.


def layouts_of(method: Any) -> list[Layout]:
    if type(method) not in _LAYOUTS:  # A subclass may store its weights in another way.
        raise DeclinedError(f"Octavo does not read the weights of {type(method).__name__}")
    layouts = []
    for stack, cols in zip(STACKS, (method.moe.hidden_dim, padded_width(method)), strict=True):
        layouts.append(layout := _LAYOUTS[type(method)](method, stack, cols))
        check_rows(layout.format, cols)
        if isinstance(layout, E2m1):
            checked_groups(FORMATS[layout.format].group_size or -1, cols)
    return layouts


def padded_width(method: Any) -> int:
    """gpt-oss's loader gives each rank whole groups, and so the last rank fewer."""
    width: int = method.moe.intermediate_size_per_partition
    return width + -width % 32 if isinstance(method, GptOssMxfp4MoEMethod) else width


def _fp8(method: Any, stack: str, cols: int) -> Layout:
    """Where a shard cuts a block, the loader repeats each scale over smaller blocks."""
    block = method.moe_block_shape and tuple(method.moe_block_shape)
    return EightBit("fp8", "fp8", f"{stack}weight", stack + method.weight_scale_name, block)


def _other_fp8(method: Any, stack: str, cols: int) -> Layout:
    block = getattr(method, "weight_block_size", None)
    return EightBit("fp8", "fp8", f"{stack}weight", f"{stack}weight_scale", block and tuple(block))


def _int8(method: Any, stack: str, cols: int) -> Layout:
    return EightBit("int8", "int8", f"{stack}weight", f"{stack}weight_scale", None)


def _compressed_integers(method: Any, stack: str, cols: int) -> Layout:
    has_zeros = not method.weight_quant.symmetric
    check_integers(method.num_bits, has_zeros)
    return PackedIntegers(
        f"int{method.num_bits}", "none" if method.input_quant is None else "fp8",
        f"{stack}weight_packed", f"{stack}weight_scale", checked_groups(method.group_size, cols),
        zeros=f"{stack}weight_zero_point" if has_zeros else None,
    )  # fmt: skip


def _gptq(method: Any, stack: str, cols: int) -> Layout:
    config = method.quant_config
    check_integers(config.weight_bits, has_zeros=False)
    if not config.is_sym:
        raise DeclinedError("Octavo takes no GPTQ zeros from vLLM")
    return PackedIntegers(
        f"int{config.weight_bits}", "none", f"{stack}qweight", f"{stack}scales",
        checked_groups(config.group_size, cols), is_transposed=True, unused=(f"{stack}qzeros",),
    )  # fmt: skip


def _awq(method: Any, stack: str, cols: int) -> Layout:
    size = checked_groups(method.quant_config.group_size, cols)
    return awq_layout(size, stack)


def _regrouped_integers(method: Any, stack: str, cols: int) -> Layout:
    """GPTQ and AWQ where a shard cuts a group, which this method's loader then makes smaller."""
    config, moe = method.quant_config, method.moe
    check_integers(config.weight_bits, config.has_zp)
    size = math.gcd(config.group_size, moe.hidden_dim, moe.intermediate_size_per_partition)
    return PackedIntegers(
        f"int{config.weight_bits}", "none", f"{stack}qweight", f"{stack}scales",
        checked_groups(size, cols), zeros=f"{stack}qzeros" if config.has_zp else None,
    )  # fmt: skip


def _mxfp4(method: Any, stack: str, cols: int) -> Layout:
    codes = "weight_packed" if isinstance(method, PackedMxfp4MoEMethod) else "weight"
    return E2m1("mxfp4", "none", stack + codes, f"{stack}weight_scale")


def _compressed_nvfp4(method: Any, stack: str, cols: int) -> Layout:
    return compressed_nvfp4_layout(stack)


def _modelopt_nvfp4(method: Any, stack: str, cols: int) -> Layout:
    check_nvfp4_groups(method.quant_config.group_size)
    return modelopt_nvfp4_layout(stack)


_LAYOUTS: dict[type, Callable[[Any, str, int], Layout]] = {
    Fp8MoEMethod: _fp8,
    fp8.CompressedTensorsW8A8Fp8MoEMethod: _other_fp8,
    mxfp8.CompressedTensorsW8A8Mxfp8MoEMethod: _other_fp8,
    ModelOptFp8MoEMethod: _other_fp8,
    ModelOptMxFp8FusedMoE: _other_fp8,
    int8.CompressedTensorsW8A8Int8MoEMethod: _int8,
    integers.CompressedTensorsWNA16MoEMethod: _compressed_integers,
    w4a8_fp8.CompressedTensorsW4A8Fp8MoEMethod: _compressed_integers,
    AutoGPTQMoEMethod: _gptq,
    AutoAWQMoEMethod: _awq,
    MoeWNA16Method: _regrouped_integers,
    GptOssMxfp4MoEMethod: _mxfp4,
    PackedMxfp4MoEMethod: _mxfp4,
    w4a4_mxfp4.CompressedTensorsW4A4Mxfp4MoEMethod: _mxfp4,
    w4a8_mxfp4.CompressedTensorsW4A8Mxfp4MoEMethod: _mxfp4,
    nvfp4.CompressedTensorsW4A4Nvfp4MoEMethod: _compressed_nvfp4,
    ModelOptNvFp4FusedMoE: _modelopt_nvfp4,
}
