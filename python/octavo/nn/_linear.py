"""Replacements for `torch.nn.Linear`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from octavo._arguments import Block, check_choice, resolve_block, wrong_type
from octavo._int4.layout import GROUP, PACK
from octavo._int4.rounding import quantize_int4
from octavo._int4.weight import STORED_NAMES, Int4Weight
from octavo._matmul import linear
from octavo._quantize import QuantizedTensor, quantize, unpack
from octavo._regrid import transposed
from octavo.nn._frozen import FP8, Device, FrozenModule, blank_scales


class QuantizedLinear(FrozenModule):
    bias: torch.nn.Parameter | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool,
        device: Device,
        dtype: torch.dtype | None,
    ) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        self._set_bias(torch.zeros(out_features, device=device, dtype=dtype) if bias else None)

    @property
    def quantized(self) -> QuantizedTensor | Int4Weight:
        raise NotImplementedError

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.quantized, self.bias)

    def extra_repr(self) -> str:
        return f"{self.in_features} -> {self.out_features}, bias={self.bias is not None}"

    def _set_bias(self, bias: Tensor | None) -> None:
        if bias is not None and bias.shape != (self.out_features,):
            raise ValueError(f"bias: expected shape [{self.out_features}], got {list(bias.shape)}")
        frozen = None if bias is None else torch.nn.Parameter(bias.detach(), requires_grad=False)
        self.register_parameter("bias", frozen)


class Fp8Linear(QuantizedLinear):
    """Holds `weight`, `weight_scale_inv` and `bias`, at first zeros. `dtype` is the bias's."""

    weight: Tensor
    weight_scale_inv: Tensor

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        block: Block = (128, 128),
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        self.block = resolve_block(block, (out_features, in_features))
        self.register_buffer(
            "weight", torch.zeros(out_features, in_features, dtype=FP8, device=device)
        )
        self.register_buffer("weight_scale_inv", blank_scales(self.weight, self.block))

    @staticmethod
    def from_quantized(weight: QuantizedTensor, bias: Tensor | None = None) -> Fp8Linear:
        """Shares the weight's memory."""
        codes, scales, *block = unpack("weight", weight)
        if codes.dim() != 2:
            raise ValueError(f"weight: expected 2 axes, got shape {list(codes.shape)}")
        layer = Fp8Linear(codes.shape[1], codes.shape[0], block=block, device="meta")
        layer.weight, layer.weight_scale_inv = codes, scales
        layer._set_bias(bias)
        return layer

    @staticmethod
    def from_linear(layer: torch.nn.Linear, block: Block = (128, 128)) -> Fp8Linear:
        return Fp8Linear.from_quantized(quantize(layer.weight, block), layer.bias)

    @property
    def quantized(self) -> QuantizedTensor:
        return QuantizedTensor(self.weight, self.weight_scale_inv, self.block)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, block={self.block}"


class Fp8Conv1D(Fp8Linear):
    """Shows its tensors transposed, as transformers' `Conv1D` does. In memory they are not."""

    def __init__(self, weight: QuantizedTensor, bias: Tensor | None) -> None:
        super().__init__(weight.shape[1], weight.shape[0], block=weight.block, device="meta")
        self.weight, self.weight_scale_inv = weight.codes.contiguous().mT, weight.scales.mT
        self._set_bias(bias)

    @property
    def quantized(self) -> QuantizedTensor:
        return transposed(QuantizedTensor(self.weight, self.weight_scale_inv, self.block[::-1]))


class W4A8Linear(QuantizedLinear):
    """Holds QServe's tensors and `bias`, which start as zeros. `dtype` is the bias's."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        group_size: int | None = 128,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        check_choice("group_size", group_size, (GROUP, None))
        super().__init__(in_features, out_features, bias, device, dtype)
        self.group_size = group_size
        n, groups = -(-out_features // PACK) * PACK, -(-in_features // GROUP)
        shapes = {"qweight": (n, groups * GROUP // 2), "s1_scales": (n,)}
        shapes |= (
            {"s2_scales": (groups, n), "s2_zeros": (groups, n)}
            if group_size
            else {"s1_szeros": (n,)}
        )
        for name in STORED_NAMES.values():
            kind = torch.float16 if name.startswith("s1") else torch.int8
            self.register_buffer(
                name,
                torch.zeros(shapes[name], dtype=kind, device=device) if name in shapes else None,
            )

    @staticmethod
    def from_quantized(weight: Int4Weight, bias: Tensor | None = None) -> W4A8Linear:
        """Shares the weight's memory."""
        if not isinstance(weight, Int4Weight):
            raise wrong_type("weight", "an Int4Weight", weight)
        group_size = None if weight.group_scales is None else GROUP
        layer = W4A8Linear(weight.shape[1], weight.shape[0], group_size=group_size, device="meta")
        for attribute, name in STORED_NAMES.items():
            setattr(layer, name, getattr(weight, attribute))
        layer._set_bias(bias)
        return layer

    @staticmethod
    def from_linear(layer: torch.nn.Linear, group_size: int | None = 128) -> W4A8Linear:
        return W4A8Linear.from_quantized(quantize_int4(layer.weight, group_size), layer.bias)

    @property
    def quantized(self) -> Int4Weight:
        tensors = {attribute: getattr(self, name) for attribute, name in STORED_NAMES.items()}
        return Int4Weight(**tensors, shape=(self.out_features, self.in_features), check=False)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, group_size={self.group_size}"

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
    weight: QuantizedTensor | Int4Weight, bias: Tensor | None = None
) -> Fp8Linear | W4A8Linear:
    if isinstance(weight, Int4Weight):
        return W4A8Linear.from_quantized(weight, bias)
    return Fp8Linear.from_quantized(weight, bias)
