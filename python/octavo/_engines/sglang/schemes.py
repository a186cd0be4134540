"""From the method and scheme that SGLang chose for a linear layer to the layout that they load."""

from collections.abc import Callable
from typing import Any

from sglang.srt.layers.quantization.awq.schemes import AWQLinearScheme, AWQMarlinLinearScheme
from sglang.srt.layers.quantization.compressed_tensors.schemes import (
    CompressedTensorsW4A4Fp4,
    CompressedTensorsW4A16Fp4,
    CompressedTensorsW4A16Mxfp4,
    CompressedTensorsW8A8Fp8,
    CompressedTensorsW8A8Int8,
    CompressedTensorsW8A16Fp8,
    CompressedTensorsWNA16,
)
from sglang.srt.layers.quantization.fp8 import Fp8LinearMethod
from sglang.srt.layers.quantization.gptq.schemes import GPTQMarlinLinearScheme
from sglang.srt.layers.quantization.modelopt_quant import (
    ModelOptFp4LinearMethod,
    ModelOptFp8LinearMethod,
    ModelOptNvFp4A16LinearMethod,
)
from sglang.srt.runtime_context import get_exec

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
from octavo._operands import InputFormat
from octavo._weight import CODE_TYPES


def layout_of(layer: Any) -> Layout:
    scheme = layer.scheme or layer.quant_method
    if type(scheme) not in _LAYOUTS:  # A subclass may store its weights in another way.
        raise DeclinedError(f"Octavo does not read the weights of {type(scheme).__name__}")
    layout = _LAYOUTS[type(scheme)](layer, scheme)
    kind = {"fp8": "fp8", "mxfp4": "fp4", "nvfp4": "fp4"}.get(layout.format)
    if kind and (backend := getattr(get_exec().kernel, f"{kind}_gemm_runner_backend")) != "auto":
        raise DeclinedError(f"--{kind}-gemm-backend is set to {backend}")
    check_rows(layout.format, _cols(layer))
    return layout


def _eight_bit(format: str, inputs: InputFormat) -> Callable[[Any, Any], Layout]:
    """Inputs get their scales as they come, so stored scales and zero points do not matter."""

    def layout(layer: Any, scheme: Any) -> Layout:
        if layer.weight.dtype != CODE_TYPES[format]:
            raise DeclinedError("SGLang quantises these weights as it loads them")
        scales = "weight_scale_inv" if hasattr(layer, "weight_scale_inv") else "weight_scale"
        block = getattr(scheme, "weight_block_size", None)
        return EightBit(format, inputs, "weight", scales, block and tuple(block))

    return layout


def _compressed_integers(layer: Any, scheme: Any) -> Layout:
    bits = 32 // scheme.pack_factor
    check_integers(bits, has_zeros=not scheme.symmetric)
    size = _group_size(layer, bits, scheme.group_size, scheme.has_g_idx)
    return PackedIntegers(
        f"int{bits}", "none", "weight_packed", "weight_scale", size,
        zeros=None if scheme.symmetric else "weight_zero_point",
        g_idx="weight_g_idx" if scheme.has_g_idx else None,
    )  # fmt: skip


def _gptq(layer: Any, scheme: Any) -> Layout:
    config = scheme.quant_config
    if not config.is_sym:
        raise DeclinedError("Octavo takes no GPTQ zeros from SGLang")
    check_integers(config.weight_bits, has_zeros=False)
    size = _group_size(layer, config.weight_bits, config.group_size, config.desc_act)
    return PackedIntegers(
        f"int{config.weight_bits}", "none", "qweight", "scales", size, is_transposed=True,
        g_idx="g_idx" if config.desc_act else None, unused=("qzeros",),
    )  # fmt: skip


def _awq(layer: Any, scheme: Any) -> Layout:
    config = scheme.quant_config
    check_integers(config.weight_bits, has_zeros=True)
    size = _group_size(layer, config.weight_bits, config.group_size, has_g_idx=False)
    return awq_layout(size)


def _mxfp4(layer: Any, scheme: Any) -> Layout:
    return E2m1("mxfp4", "none", "weight_packed", "weight_scale")


def _compressed_nvfp4(layer: Any, scheme: Any) -> Layout:
    return compressed_nvfp4_layout()


def _modelopt_nvfp4(layer: Any, scheme: Any) -> Layout:
    if hasattr(layer, "pre_quant_scale"):
        raise DeclinedError("Octavo applies no factors to a layer's inputs")
    check_nvfp4_groups(scheme.quant_config.group_size)
    return modelopt_nvfp4_layout()


def _group_size(layer: Any, bits: int, size: int, has_g_idx: bool) -> int | None:
    """Of integer codes. `None` stands for all of K."""
    if has_g_idx and bits != 4:
        raise DeclinedError("only 4-bit weights may have act-order")
    if has_g_idx and _cols(layer) != layer.input_size:
        raise DeclinedError("a shard of an act-order weight has uneven groups")
    return checked_groups(size, _cols(layer))


def _cols(layer: Any) -> int:
    return int(getattr(layer, "input_size_per_partition", layer.input_size))


_LAYOUTS: dict[type, Callable[[Any, Any], Layout]] = {
    Fp8LinearMethod: _eight_bit("fp8", "fp8"),
    ModelOptFp8LinearMethod: _eight_bit("fp8", "fp8"),
    CompressedTensorsW8A8Fp8: _eight_bit("fp8", "fp8"),
    CompressedTensorsW8A16Fp8: _eight_bit("fp8", "none"),
    CompressedTensorsW8A8Int8: _eight_bit("int8", "int8"),
    CompressedTensorsWNA16: _compressed_integers,
    GPTQMarlinLinearScheme: _gptq,
    AWQLinearScheme: _awq,
    AWQMarlinLinearScheme: _awq,
    CompressedTensorsW4A16Mxfp4: _mxfp4,
    CompressedTensorsW4A16Fp4: _compressed_nvfp4,
    CompressedTensorsW4A4Fp4: _compressed_nvfp4,
    ModelOptFp4LinearMethod: _modelopt_nvfp4,
    ModelOptNvFp4A16LinearMethod: _modelopt_nvfp4,
}
