"""Replacements for `torch.nn.Linear`."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from octavo._arguments import FLOATS, Block, check_choice
from octavo._int4.layout import GROUP, PACK
from octavo._int4.rounding import quantize_int4
from octavo._int4.weight import STORED_NAMES, Int4Weight
from octavo._matmul import linear
from octavo._operands import AnyWeight, InputFormat
from octavo._quantize import QuantizedTensor, quantize
from octavo._weight import FourBitWeight, Weight
from octavo.nn._codes import Codes
from octavo.nn._frozen import Device, FrozenModule, blank_fp8
from octavo.nn._gradients import refusing_gradients

_Layer = TypeVar("_Layer", bound="QuantizedLinear")


class QuantizedLinear(FrozenModule):
    """A linear layer over a `Weight` in any format, whose memory it shares.

    Its state dict has `weight`, `weight_scale` and `bias`. A 4-bit weight adds any of
    `weight_zeros`, `weight_scale_2` and `weight_g_idx`. `input_format` is as in `octavo.linear`.
    """

    weight = Codes()
    weight_scale: Tensor
    bias: torch.nn.Parameter | None

    def __init__(
        self,
        weight: AnyWeight,
        bias: Tensor | None = None,
        *,
        input_format: InputFormat | None = None,
    ) -> None:
        super().__init__(input_format, weight=weight)
        if len(weight.shape) != 2:
            raise ValueError(f"weight: expected 2 axes, got shape {list(weight.shape)}")
        self.out_features, self.in_features = weight.shape
        if bias is not None and bias.shape != (self.out_features,):
            raise ValueError(f"bias: expected shape [{self.out_features}], got {list(bias.shape)}")
        frozen = None if bias is None else torch.nn.Parameter(bias.detach(), requires_grad=False)
        self.register_parameter("bias", frozen)
        self._hold(weight)

    @property
    def quantized(self) -> AnyWeight:
        if self._layouts:
            return self._repacked("weight")
        return self._weight_of(self._codes("weight"), self._scales())

    def forward(self, x: Tensor) -> Tensor:
        result = linear(_autocast(x), self.quantized, self.bias, input_format=self.input_format)
        return refusing_gradients(result, x)

    def extra_repr(self) -> str:
        settings = ", ".join(
            f"{name}={getattr(self, name)}"
            for name in ("format", "block", "group_size", "input_format")
            if hasattr(self, name)
        )
        return (
            f"{self.in_features} -> {self.out_features}, bias={self.bias is not None}, {settings}"
        )

    def _hold(self, weight: AnyWeight) -> None:
        assert not isinstance(weight, Int4Weight)
        if isinstance(weight, Weight):
            self.format = weight.format
        self.block = weight.block
        self._register("weight", weight)

    def _lay_out(self) -> None:
        self._hold(self.quantized)

    def _scales(self) -> Tensor:
        return self.weight_scale

    def _weight_of(self, codes: Tensor, scales: Tensor) -> AnyWeight:
        return Weight(self.format, codes, scales, self.block, check=False)


class QuantizedConv1D(QuantizedLinear):
    """Shows its tensors transposed, as transformers' `Conv1D` does. In memory they are not."""

    @property
    def quantized(self) -> AnyWeight:
        return self._weight_of(self._codes("weight").mT, self._scales().mT)

    def _hold(self, weight: AnyWeight) -> None:
        assert not isinstance(weight, Int4Weight)
        if weight.codes.stride(1) != 1:
            weight = replace(weight, codes=weight.codes.contiguous())
        super()._hold(weight)
        for name, buffer in list(self.named_buffers()):
            self.register_buffer(name, buffer.mT)


class Fp8Linear(QuantizedLinear):
    """Holds `weight`, `weight_scale_inv` and `bias`, at first zeros. `dtype` is the bias's."""

    _WEIGHT_TYPE = QuantizedTensor, "a QuantizedTensor, as octavo.quantize returns"

    weight_scale_inv: Tensor
    quantized: QuantizedTensor

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        block: Block = (128, 128),
        input_format: InputFormat | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        weight = blank_fp8((out_features, in_features), block, device)
        zeros = torch.zeros(out_features, device=device, dtype=dtype) if bias else None
        super().__init__(weight, zeros, input_format=input_format)

    @staticmethod
    def from_quantized(
        weight: QuantizedTensor,
        bias: Tensor | None = None,
        *,
        input_format: InputFormat | None = None,
    ) -> Fp8Linear:
        """Shares the weight's memory."""
        return _holding(Fp8Linear, weight, bias, input_format)

    @staticmethod
    def from_linear(
        layer: torch.nn.Linear,
        block: Block = (128, 128),
        *,
        input_format: InputFormat | None = None,
    ) -> Fp8Linear:
        return _holding(Fp8Linear, quantize(layer.weight, block), layer.bias, input_format)

    def _scales(self) -> Tensor:
        return self.weight_scale_inv

    def _weight_of(self, codes: Tensor, scales: Tensor) -> QuantizedTensor:
        return QuantizedTensor(codes, scales, self.block)


class Fp8Conv1D(QuantizedConv1D, Fp8Linear):
    """An `Fp8Linear` that shows its tensors transposed."""

    quantized: QuantizedTensor


class W4A8Linear(QuantizedLinear):
    """Holds QServe's tensors and `bias`, which start as zeros. `dtype` is the bias's."""

    _WEIGHT_TYPE = Int4Weight, "an Int4Weight"

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        group_size: int | None = 128,
        input_format: InputFormat | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        check_choice("group_size", group_size, (GROUP, None))
        n, groups = -(-out_features // PACK) * PACK, -(-in_features // GROUP)
        halves = ["scales"] if group_size else ["scales", "zeros"]
        shapes = {"packed": (n, groups * GROUP // 2)}
        if group_size:
            shapes |= {"group_scales": (groups, n), "group_zeros": (groups, n)}
        weight = Int4Weight(
            **{each: torch.zeros(shapes[each], dtype=torch.int8, device=device) for each in shapes},
            **{each: torch.zeros(n, dtype=torch.float16, device=device) for each in halves},
            shape=(out_features, in_features),
            check=False,
        )
        zeros = torch.zeros(out_features, device=device, dtype=dtype) if bias else None
        super().__init__(weight, zeros, input_format=input_format)

    @staticmethod
    def from_quantized(
        weight: Int4Weight, bias: Tensor | None = None, *, input_format: InputFormat | None = None
    ) -> W4A8Linear:
        """Shares the weight's memory."""
        return _holding(W4A8Linear, weight, bias, input_format)

    @staticmethod
    def from_linear(
        layer: torch.nn.Linear,
        group_size: int | None = 128,
        *,
        input_format: InputFormat | None = None,
    ) -> W4A8Linear:
        weight = quantize_int4(layer.weight, group_size)
        return _holding(W4A8Linear, weight, layer.bias, input_format)

    @property
    def quantized(self) -> Int4Weight:
        tensors = {attribute: getattr(self, name) for attribute, name in STORED_NAMES.items()}
        return Int4Weight(**tensors, shape=(self.out_features, self.in_features), check=False)

    def _hold(self, weight: AnyWeight) -> None:
        for attribute, name in STORED_NAMES.items():
            self.register_buffer(name, getattr(weight, attribute))
        self.group_size = None if self.s2_scales is None else GROUP

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        names = {
            key: prefix + name
            for key, name in STORED_NAMES.items()
            if getattr(self, name) is not None
        }
        if all(name in state_dict for name in names.values()):
            try:
                Int4Weight(
                    **{key: state_dict[name] for key, name in names.items()},
                    shape=self.quantized.shape,
                )
            except ValueError as error:
                raise ValueError(f"{prefix}qweight: {error}") from None
        super()._load_from_state_dict(state_dict, prefix, *rest)


def linear_of(
    weight: AnyWeight,
    bias: Tensor | None = None,
    input_format: InputFormat | None = None,
    conv1d: bool = False,
) -> QuantizedLinear:
    """The layer for this type of weight, which is `[N, K]`. Packed weights have no transpose."""
    kind: type[QuantizedLinear] = QuantizedConv1D if conv1d else QuantizedLinear
    if isinstance(weight, QuantizedTensor):
        kind = Fp8Conv1D if conv1d else Fp8Linear
    elif isinstance(weight, Int4Weight):
        kind = W4A8Linear
    elif isinstance(weight, FourBitWeight):
        kind = QuantizedLinear
    return _holding(kind, weight, bias, input_format)


def _autocast(x: Tensor) -> Tensor:
    """As `torch.nn.Linear` takes its input."""
    if not isinstance(x, Tensor) or x.dtype not in FLOATS:
        return x
    device = "cuda" if x.is_cuda else "cpu"
    return x.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else x


def _holding(
    kind: type[_Layer], weight: AnyWeight, bias: Tensor | None, input_format: InputFormat | None
) -> _Layer:
    """Passes over the constructors that take sizes, as they would make blank weights."""
    layer = kind.__new__(kind)
    QuantizedLinear.__init__(layer, weight, bias, input_format=input_format)
    return layer
