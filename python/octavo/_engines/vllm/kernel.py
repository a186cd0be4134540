"""What Octavo's linear kernels for vLLM share, and how they keep a weight in a layer.

After an update vLLM processes each layer again, and its captured graphs then need the addresses to
have stayed. It sees to that for the layer's parameters, so every tensor is one.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.model_executor.kernels.linear.base import LinearKernel
from vllm.model_executor.utils import replace_parameter, retire_parameter

from octavo._engines.scope import declined
from octavo._four_bit.records import Repacked, repack
from octavo._four_bit.stored import Stored
from octavo._matmul import linear
from octavo._operands import InputFormat
from octavo._scales import column_major
from octavo._weight import CODE_TYPES, FourBitWeight, Weight

_ALIGNMENT = 16


class Kernel(LinearKernel):  # type: ignore[misc]
    """vLLM makes one for each layer."""

    format: str
    input_format: InputFormat = "none"
    codes_name = "weight"
    is_transposed = False
    """Whether vLLM wants the parameter of 8-bit codes to be `[K, N]`."""

    def __init__(self, config: Any, layer_param_names: Sequence[str] = ()) -> None:
        self.config = config
        self.batch_invariant = bool(envs.VLLM_BATCH_INVARIANT)

    @classmethod
    def why_not(cls, config: Any) -> str | None:
        return None

    @classmethod
    def can_implement(cls, config: Any) -> tuple[bool, str | None]:
        if reason := cls.why_not(config):
            declined(reason)
        return reason is None, reason

    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> tuple[bool, None]:
        return True, None  # It is offered only on a device that Octavo can use.

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True

    @classmethod
    def _supports_quant_scheme(cls, weight_key: object, activation_key: object) -> bool:
        return True

    def fuse_input_hadamard(self, size: int) -> bool:
        return False

    def apply_weights(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return linear(
            x, self.weight(layer), bias,
            batch_invariant=self.batch_invariant, input_format=self.input_format,
        )  # fmt: skip

    def weight(self, layer: Any) -> Weight:
        codes, scales = getattr(layer, self.codes_name), layer.octavo_scales
        if self.format not in CODE_TYPES:
            return FourBitWeight.over(Repacked(self.layout, codes, scales, *[None] * 5))
        codes = codes.mT if self.is_transposed else codes
        return Weight(self.format, codes, scales, self.block, check=False)

    def hold_eight_bit(self, layer: Any, weight: Weight) -> None:
        """vLLM's scales and the shape of its codes stay, because attention layers read them."""
        codes = weight.codes.mT if self.is_transposed else weight.codes
        if not codes.is_set_to(getattr(layer, self.codes_name)):
            replace_parameter(layer, self.codes_name, codes)
        # A kernel reads the scales of neighbouring channels together.
        scales = column_major(weight.scales, padding=1)
        replace_parameter(layer, "octavo_scales", scales)
        self.block = weight.block

    def hold_four_bit(self, layer: Any, stored: Stored, spent: Sequence[str]) -> None:
        """The records take the place of the codes, and the `spent` parameters are left empty.

        An update is loaded into all of those parameters' memory, which therefore cannot be freed.
        They lie end to end in the buffer that has the records, so nothing is held twice.
        """
        repacked = repack(stored)
        records, codes = repacked.records, getattr(layer, self.codes_name)
        sizes = [getattr(layer, name).nbytes for name in (self.codes_name, *spent)]
        *starts, end = accumulate(size + -size % _ALIGNMENT for size in sizes)
        size, storage = max(records.nbytes, end), codes.untyped_storage()
        is_update = hasattr(layer, "octavo_scales") and storage.nbytes() == size
        buffer = records.new_empty(0).set_(storage) if is_update else records.new_empty(size)
        codes.data = buffer[: records.nbytes].view_as(records).copy_(records)
        for name, start in zip(spent, starts, strict=True):
            parameter = getattr(layer, name)
            parameter.data = buffer[start:start].view(parameter.dtype)
            retire_parameter(layer, name)
        replace_parameter(layer, "octavo_scales", repacked.channel_scales)
        self.layout = repacked.layout


def held_layers(module: torch.nn.Module) -> list[Any]:
    """Those whose loaded weights Octavo holds."""
    return [each for each in module.modules() if hasattr(each, "octavo_scales")]


def is_taken(layer: Any) -> bool:
    """It is known before the weights are loaded."""
    return _leads_to_octavo(layer.quant_method) or _leads_to_octavo(getattr(layer, "scheme", None))


def _leads_to_octavo(owner: object) -> bool:
    """A method may hold a kernel or its class under any name, or within a scheme or a wrapper."""
    if isinstance(owner, Kernel) or (isinstance(owner, type) and issubclass(owner, Kernel)):
        return True
    is_holder = any(hasattr(owner, name) for name in ("apply", "apply_weights"))
    if not is_holder or isinstance(owner, (type, torch.nn.Module)):
        return False
    return any(map(_leads_to_octavo, getattr(owner, "__dict__", {}).values()))
