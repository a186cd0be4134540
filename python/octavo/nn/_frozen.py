"""What the layers share: buffers that move between devices, but never change their type."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from octavo._arguments import Block, check_choice, resolve_block, wrong_type
from octavo._operands import INPUT_FORMATS, InputFormat
from octavo._quantize import QuantizedTensor
from octavo._regrid import BlockScaled
from octavo._scales import scales_shape
from octavo._weight import FourBitWeight, Weight
from octavo.nn._repacked import RepackedModule

FP8 = torch.float8_e4m3fn
_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

Device = torch.device | str | int | None


class FrozenModule(RepackedModule):
    """A dtype cast reaches its parameters, and leaves its buffers as they are."""

    _WEIGHT_TYPE: ClassVar[tuple[type, str]] = Weight, "a Weight, as octavo.quantize_weight returns"

    input_format: InputFormat | None = None
    _stands_in = False
    """Whether it has replaced a module in a model."""
    _is_transposed = False
    """Whether that module's weights were `[K, N]`."""

    def __init__(self, input_format: InputFormat | None, **weights: object) -> None:
        check_choice("input_format", input_format, (*INPUT_FORMATS, None))
        kind, expected = self._WEIGHT_TYPE
        for name, weight in weights.items():
            if not isinstance(weight, kind):
                raise wrong_type(name, expected, weight)
        super().__init__()
        self.input_format = input_format

    def _lay_out(self) -> None:
        """Arranges new buffers as the kernels read them best, so that no call has to."""
        raise NotImplementedError

    def _codes(self, name: str) -> Tensor:
        codes = self._buffers[name]
        assert codes is not None
        return codes

    def _register(self, name: str, weight: BlockScaled) -> None:
        if isinstance(weight, FourBitWeight):
            self._hold_repacked(name, weight)
            return
        # Making a `Weight` again aligns its rows for the device that it is now on.
        for key, tensor in stored(name, replace(weight)).items():
            self.register_buffer(key, tensor)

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
        self._lay_out()
        return self

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if not keep_vars:  # Padding and the order in memory belong to the kernels.
            for name, buffer in self._saved_buffers().items():
                destination[prefix + name] = buffer.detach().contiguous()

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        # Copying would convert unquantised values into codes without a word.
        for name, buffer in self._saved_buffers().items():
            given = state_dict.get(prefix + name)
            if not isinstance(given, Tensor) or given.dtype == buffer.dtype:
                continue
            if buffer.element_size() == 1 or not given.is_floating_point():
                raise ValueError(f"{prefix}{name}: expected {buffer.dtype}, got {given.dtype}")
            state_dict[prefix + name] = given.to(buffer.dtype)
        super()._load_from_state_dict(state_dict, prefix, *rest)
        self._lay_out()


def stored(name: str, weight: BlockScaled) -> dict[str, Tensor]:
    """A `Weight` takes compressed-tensors' names, and a `QuantizedTensor` takes DeepSeek's."""
    suffix = "_scale" if isinstance(weight, Weight) else "_scale_inv"
    return {name: weight.codes, name + suffix: weight.scales}


def blank_fp8(shape: tuple[int, ...], block: Block, device: Device) -> QuantizedTensor:
    sizes = resolve_block(block, shape)
    codes = torch.zeros(shape, dtype=FP8, device=device)
    scales = torch.zeros(scales_shape(shape, sizes), dtype=torch.float32, device=device)
    return QuantizedTensor(codes, scales, sizes)
