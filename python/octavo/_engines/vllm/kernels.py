"""A kernel for each way in which vLLM's loaders leave a linear layer's weight."""

from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.quantization.utils.w8a8_utils import convert_to_channelwise
from vllm.scalar_type import scalar_types

from octavo._arguments import Block
from octavo._engines.layouts import tame
from octavo._engines.scope import why_not_groups
from octavo._engines.vllm.holder import Holder
from octavo._engines.vllm.kernel import Kernel
from octavo._engines.vllm.scope import load_formats
from octavo._formats.scheme import PER_CHANNEL, PER_TENSOR
from octavo._formats.words import BYTE_ZERO, as_bytes, unpacked
from octavo._operands import InputFormat
from octavo._scales import as_floats
from octavo._weight import Weight


class OctavoFp8(Kernel):
    format = "fp8"
    input_format: InputFormat = "fp8"

    def process_weights_after_loading(self, layer: Any) -> None:
        block = self.config.weight_quant_key.scale.group_shape
        self.holder.is_transposed = min(block) < 0  # A scale covers a whole axis.
        if self.holder.is_transposed:
            codes, scales, block = layer.weight.data.mT, None, None
        else:
            codes, scales = layer.weight.data, getattr(layer, "weight_scale_inv", None)
            block = getattr(layer, "weight_block_size", None) or block  # Some keys say 128 for any.
        scales = layer.weight_scale if scales is None else scales
        _check_loaded(layer, scales.data)
        self.holder.hold(layer, _eight_bit(self.format, codes, scales.data, block))


class OctavoWeightOnlyFp8(OctavoFp8):
    input_format = "none"


class OctavoMxFp8(Kernel):
    format = "fp8"
    supports_pre_processed_weights = False

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.input_format = "none" if config.activation_quant_key is None else "fp8"

    def process_weights_after_loading(self, layer: Any) -> None:
        weight = _eight_bit(self.format, layer.weight.data, layer.weight_scale.data, 32)
        self.holder.hold(layer, weight)


class OctavoInt8(Kernel):
    """Inputs get their scales as they come, so stored scales and zero points do not matter."""

    format, input_format = "int8", "int8"

    def process_weights_after_loading(self, layer: Any) -> None:
        scales = layer.weight_scale.data
        if not self.config.is_channelwise and scales.numel() > 1:  # One for each fused part.
            scales = convert_to_channelwise(scales, layer.logical_widths)
        self.holder.hold(layer, _eight_bit(self.format, layer.weight.data, scales, None))


class OctavoPackedIntegers(Kernel):
    """GPTQ's, AWQ's and compressed-tensors' offset codes, in int32 words along K."""

    w_zp_name = None  # vLLM would delete GPTQ's unused zeros by this name, and updates load them.

    def __init__(
        self,
        config: Any,
        w_q_param_name: str,
        w_s_param_name: str,
        w_zp_param_name: str | None = None,
    ) -> None:
        super().__init__(config)
        self.format = f"int{config.weight_type.size_bits}"
        self.input_format = "fp8" if config.act_type == torch.float8_e4m3fn else "none"
        self.holder, self.scales_name = Holder(w_q_param_name), w_s_param_name
        self.zeros_name = w_zp_param_name or ""

    @classmethod
    def why_not(cls, config: Any) -> str | None:
        kinds = [scalar_types.uint4b8, scalar_types.uint8b128]
        if config.zero_points:
            kinds = [scalar_types.uint4]
        elif config.act_type == torch.float8_e4m3fn:
            kinds = [scalar_types.int4]  # That scheme says signed, and loads offset codes.
        if config.weight_type not in kinds:
            return f"Octavo takes no {config.weight_type} weights from vLLM"
        size, (cols, _) = config.group_size, config.partition_weight_shape
        return why_not_groups(size, cols) if 0 < size < config.full_weight_shape[0] else None

    def process_weights_after_loading(self, layer: Any) -> None:
        (k, n), bits = self.config.partition_weight_shape, self.config.weight_type.size_bits
        size = self.config.group_size if 0 < self.config.group_size < k else None
        codes = as_bytes(_by_channel(getattr(layer, self.holder.codes)), k, bits)[:n]
        scales = _by_channel(getattr(layer, self.scales_name))[:n]
        if bits == 8:
            signed = (codes ^ BYTE_ZERO).view(torch.int8)
            self.holder.hold(layer, Weight(self.format, signed, scales, size))
            return
        zeros = None
        if self.config.zero_points:
            zeros = unpacked(_by_channel(getattr(layer, self.zeros_name)).mT, n, bits).mT
        spent = [name for name in (self.scales_name, self.zeros_name) if hasattr(layer, name)]
        self.holder.hold(
            layer, Weight(self.format, codes, scales, size, zeros, shape=(n, k)), spent
        )


class OctavoMxFp4(Kernel):
    format = "mxfp4"

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.may_be_dummy = "dummy" in load_formats(get_current_vllm_config())

    @classmethod
    def executed_activation_key(cls, activation_quant_key: object) -> None:
        return None

    def process_weights_after_loading(self, layer: Any) -> None:
        codes, scales = layer.weight.data, layer.weight_scale.data
        if self.may_be_dummy:  # Until an update brings real scales.
            tame(scales)
            self.may_be_dummy = False
        global_scale = layer.weight_global_scale.data if self.format == "nvfp4" else None
        weight = Weight(self.format, codes, scales, global_scale=global_scale)
        self.holder.hold(layer, weight, ["weight_scale"])


class OctavoNvFp4(OctavoMxFp4):
    format = "nvfp4"


# By the names in `--linear-backend`'s overrides.
BY_SCHEME: dict[str, type[Kernel]] = {
    "fp8_block_w8a8": OctavoFp8,
    "fp8_w8a8": OctavoFp8,
    "w8a16_fp8": OctavoWeightOnlyFp8,
    "mxfp8": OctavoMxFp8,
    "int8_w8a8": OctavoInt8,
    "mixed_precision": OctavoPackedIntegers,
    "mxfp4": OctavoMxFp4,
    "nvfp4_w4a4": OctavoNvFp4,
    "nvfp4_w4a16": OctavoNvFp4,
}


def _eight_bit(format: str, codes: Tensor, scales: Tensor, block: Block) -> Weight:
    """Without a block, the number of scales tells a channel's from the tensor's."""
    if block is None:
        block, scales = PER_TENSOR if scales.numel() == 1 else PER_CHANNEL, scales.reshape(-1, 1)
    return Weight(format, codes, as_floats(scales), block)


def _check_loaded(layer: Any, scales: Tensor) -> None:
    """vLLM starts each scale at the lowest float, and does not notice if a fused part has none."""
    is_missing = as_floats(scales).float() == torch.finfo(torch.float32).min
    if is_missing.any() and not is_missing.all():
        raise ValueError(
            f"{layer.prefix}: the checkpoint has scales for only some of the layers that vLLM "
            "fuses into this one, so it would give wrong results with any kernel"
        )


def _by_channel(parameter: Any) -> Tensor:
    x: Tensor = parameter.data
    return x.mT if parameter.output_dim == 1 else x
