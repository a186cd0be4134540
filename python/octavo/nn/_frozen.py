"""What the layers share: buffers that move between devices, but never change their type."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from octavo._scales import scales_shape

FP8 = torch.float8_e4m3fn
_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32}

Device = torch.device | str | int | None


class FrozenModule(torch.nn.Module):
    """A dtype cast reaches its parameters, and leaves its buffers as they are."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "FrozenModule":
        def keeping_buffers(tensor: Tensor) -> Tensor:
            if not any(tensor is buffer for buffer in self._buffers.values()):
                return fn(tensor)
            bits = tensor.view(_BITS[tensor.element_size()])  # Most casts leave integers alone.
            result = fn(bits)
            if result.dtype != bits.dtype:
                result = bits.to(result.device)
            return result.view(tensor.dtype)

        super()._apply(keeping_buffers, recurse)  # type: ignore[no-untyped-call]
        return self

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        # Copying would convert unquantised values into codes without a word.
        for name, buffer in self.named_buffers(recurse=False):
            given = state_dict.get(prefix + name)
            if not isinstance(given, Tensor) or given.dtype == buffer.dtype:
                continue
            if buffer.element_size() == 1 or not given.is_floating_point():
                raise ValueError(f"{prefix}{name}: expected {buffer.dtype}, got {given.dtype}")
            state_dict[prefix + name] = given.to(buffer.dtype)
        super()._load_from_state_dict(state_dict, prefix, *rest)


def blank_scales(codes: Tensor, block: tuple[int, int]) -> Tensor:
    return torch.zeros(scales_shape(codes.shape, block), dtype=torch.float32, device=codes.device)
