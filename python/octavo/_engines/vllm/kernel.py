"""What Octavo's linear kernels for vLLM share."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.model_executor.kernels.linear.base import LinearKernel

from octavo._engines.scope import declined
from octavo._engines.vllm.holder import Holder
from octavo._matmul import linear
from octavo._operands import InputFormat


class Kernel(LinearKernel):  # type: ignore[misc]
    """vLLM makes one for each layer."""

    format: str
    input_format: InputFormat = "none"

    def __init__(self, config: Any, layer_param_names: Sequence[str] = ()) -> None:
        self.config, self.holder = config, Holder("weight")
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
            x, self.holder.weight(layer), bias,
            batch_invariant=self.batch_invariant, input_format=self.input_format,
        )  # fmt: skip


def has_kernel(layer: Any) -> bool:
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
