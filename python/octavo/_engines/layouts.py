"""The ways in which an engine's loaders leave a weight, or a stack of experts' weights."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from octavo._arguments import Block
from octavo._formats import awq
from octavo._formats.scheme import PER_CHANNEL
from octavo._formats.words import BYTE_ZERO, as_bytes, as_words, packed_nibbles, unpacked
from octavo._four_bit.checks import LAST_SCALE
from octavo._four_bit.stored import join_nibbles, split_nibbles
from octavo._operands import InputFormat
from octavo._scales import as_floats
from octavo._weight import FourBitWeight, Weight


@dataclass(frozen=True)
class Layout(ABC):
    """`codes` and `scales`, and the other strings of a subclass, name the layer's parameters."""

    format: str
    input_format: InputFormat
    codes: str
    scales: str

    @property
    def spent(self) -> Sequence[str]:
        """The parameters that a repacked weight takes the place of, beginning with the codes."""
        return ()

    @abstractmethod
    def read(self, layer: Any) -> Weight: ...

    def unpack(self, weight: Weight) -> dict[str, Tensor]:
        """What `read` found in the spent parameters."""
        return {}

    def tame(self, layer: Any) -> None:
        """Makes dummy parameters into a weight that can be read."""
        tame(getattr(layer, self.scales).data)


@dataclass(frozen=True)
class EightBit(Layout):
    block: Block  # Without one, each channel or each fused part has a scale.

    def read(self, layer: Any) -> Weight:
        codes, scales = getattr(layer, self.codes).data, getattr(layer, self.scales).data
        if scales.dim() < codes.dim():
            scales = _for_each_channel(scales, codes, layer)
        return Weight(self.format, codes, as_floats(scales), self.block or PER_CHANNEL)


@dataclass(frozen=True)
class PackedIntegers(Layout):
    """Offset codes in words along K. GPTQ's tensors are the transposes of compressed-tensors'."""

    group_size: int | None
    is_transposed: bool = False
    zeros: str | None = None
    g_idx: str | None = None
    unused: tuple[str, ...] = ()

    @property
    def spent(self) -> Sequence[str]:
        names = [self.codes, self.scales if self.format == "int4" else None, self.zeros]
        return (*filter(None, names), *self.unused)

    def read(self, layer: Any) -> Weight:
        words, scales = (self._turned(getattr(layer, x).data) for x in (self.codes, self.scales))
        codes = as_bytes(words, words.element_size() * words.shape[-1], 8)
        if self.format == "int8":
            return Weight("int8", (codes ^ BYTE_ZERO).view(torch.int8), scales, self.group_size)
        rows = codes.shape[-2]
        zeros = unpacked(getattr(layer, self.zeros).data.mT, rows, 4).mT if self.zeros else None
        g_idx = getattr(layer, self.g_idx).data if self.g_idx else None
        return Weight("int4", codes, scales, self.group_size, zeros, g_idx=g_idx)

    def unpack(self, weight: Weight) -> dict[str, Tensor]:
        if not isinstance(weight, FourBitWeight):
            return {self.codes: self._turned(as_words(weight.codes.view(torch.uint8) ^ BYTE_ZERO))}
        stored = weight.stored()
        tensors = {self.codes: as_words(stored.codes), self.scales: stored.scales}
        if self.zeros and stored.zeros is not None:
            tensors[self.zeros] = packed_nibbles(stored.zeros.mT).mT
        return {name: self._turned(x) for name, x in tensors.items()}

    def tame(self, layer: Any) -> None:
        """Groups that are out of order need a gather, which real ones will need too."""
        if self.g_idx and self.group_size:
            g_idx = getattr(layer, self.g_idx).data
            g_idx.copy_(torch.arange(len(g_idx)) % (len(g_idx) // self.group_size))

    def _turned(self, x: Tensor) -> Tensor:
        return x.mT if self.is_transposed else x


@dataclass(frozen=True)
class Awq(Layout):
    group_size: int | None
    zeros: str

    @property
    def spent(self) -> Sequence[str]:
        return self.codes, self.scales, self.zeros

    def read(self, layer: Any) -> Weight:
        words, scales, zeros = (getattr(layer, name).data for name in self.spent)
        codes = join_nibbles(awq.by_channel(words))
        return Weight("int4", codes, scales.mT, self.group_size, awq.by_channel(zeros))

    def unpack(self, weight: Weight) -> dict[str, Tensor]:
        assert isinstance(weight, FourBitWeight)
        stored = weight.stored()
        assert stored.zeros is not None
        return {
            self.codes: awq.words_of(split_nibbles(stored.codes, stored.shape[-1])),
            self.scales: stored.scales.mT,
            self.zeros: awq.words_of(stored.zeros),
        }


@dataclass(frozen=True)
class E2m1(Layout):
    """NVFP4 has a global scale for each fused part, which ModelOpt stores as a factor."""

    factors: str | None = None
    divisors: str | None = None

    @property
    def spent(self) -> Sequence[str]:
        return self.codes, self.scales

    def read(self, layer: Any) -> Weight:
        codes, scales = (getattr(layer, name).data for name in self.spent)
        factors = None
        if name := self.factors or self.divisors:
            stored = _for_each_channel(getattr(layer, name).data, codes, layer)
            factors = 1 / stored if self.divisors else stored
        return Weight(self.format, codes, scales, global_scale=factors)

    def unpack(self, weight: Weight) -> dict[str, Tensor]:
        assert isinstance(weight, FourBitWeight)
        stored = weight.stored()
        return {self.codes: stored.codes, self.scales: stored.scales}


def awq_layout(group_size: int | None, stack: str = "") -> Layout:
    """Both engines keep these families' names, which for experts start with their `stack`."""
    return Awq("int4", "none", f"{stack}qweight", f"{stack}scales", group_size, f"{stack}qzeros")


def compressed_nvfp4_layout(stack: str = "") -> Layout:
    return E2m1(
        "nvfp4", "none", f"{stack}weight_packed", f"{stack}weight_scale",
        divisors=f"{stack}weight_global_scale",
    )  # fmt: skip


def modelopt_nvfp4_layout(stack: str = "") -> Layout:
    return E2m1(
        "nvfp4", "none", f"{stack}weight", f"{stack}weight_scale", factors=f"{stack}weight_scale_2"
    )


def tame(scales: Tensor) -> None:
    """Dummy scales are any bytes, and some of those make no weight. Real ones are left alone."""
    if scales.element_size() == 1:
        scales.view(torch.uint8).clamp_(max=LAST_SCALE.get(scales.dtype, LAST_SCALE[torch.uint8]))


def _for_each_channel(scales: Tensor, codes: Tensor, layer: Any) -> Tensor:
    """From one scale for each fused part. An expert's parts are equally wide."""
    if codes.dim() == 2:
        widths = torch.tensor(layer.logical_widths, device=scales.device)
        return scales.repeat_interleave(widths)[:, None]
    parts = scales.reshape(len(codes), -1, 1)
    return parts.repeat_interleave(codes.shape[1] // parts.shape[1], 1)
