"""Chooses the family that can say how a model's weights are quantised, and writes them its way."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from octavo._arguments import resolve_block
from octavo._formats import compressed_tensors, fp8, gpt_oss, qserve
from octavo._formats.matrix import Quantized, common_block, format_of
from octavo._formats.scheme import PER_CHANNEL, Block, Scheme
from octavo._four_bit.stored import Stored
from octavo._int4.layout import GROUP
from octavo._int4.weight import Int4Weight
from octavo._operands import InputFormat
from octavo._regrid import BlockScaled, regridded

# The 8-bit inputs that each format has kernels for. Any other permission leaves them as they are.
_INPUTS: dict[str, InputFormat] = {"int8": "int8", "qserve": "int8"}


class Writer:
    """For weights with these keys. `stacks_alone` says that all are stacks of experts."""

    def __init__(self, schemes: Mapping[str, Scheme], stacks_alone: bool = False) -> None:
        if not schemes:
            raise ValueError("model: expected quantised layers to save, but found none")
        # QServe's tensors need no config, so beside others they are left out of it.
        self._described = {x: y for x, y in schemes.items() if y.format != "qserve"} or schemes
        self.schemes, self._first = schemes, next(iter(self._described.values()))
        formats = {scheme.format for scheme in self._described.values()}
        self.method = "compressed-tensors"
        if "qserve" in formats:
            self.method = "qoq"
        elif set(self._described.values()) == {self._first} and fp8.describes(self._first):
            self.method = "fp8"
        elif formats == {"mxfp4"} and stacks_alone:
            self.method = "mxfp4"

    @property
    def takes_stacks(self) -> bool:
        """Whether other programs read its experts if they are stored stacked."""
        return self.method == "fp8"

    def config(self, classes: Sequence[str], unquantized: Sequence[str]) -> dict[str, Any]:
        if self.method == "qoq":
            return qserve.config(self._first, unquantized)
        if self.method == "fp8":
            return fp8.config(self._first, unquantized)
        if self.method == "mxfp4":
            return gpt_oss.config(unquantized)
        return compressed_tensors.config(self._described, classes, unquantized)

    def tensors(self, key: str, weight: Quantized) -> dict[str, Tensor]:
        scheme = self.schemes[key]
        if isinstance(weight, BlockScaled) and scheme.block != PER_CHANNEL:
            weight = regridded(weight, resolve_block(scheme.block, weight.shape))
        elif isinstance(weight, BlockScaled) and weight.block[1] >= weight.shape[-1]:
            weight = regridded(weight, (1, weight.block[1]))
        if isinstance(weight, Int4Weight):
            tensors = qserve.tensors(key, weight)
        elif self.method == "fp8" and isinstance(weight, BlockScaled):
            tensors = fp8.tensors(key, weight)
        elif self.method == "mxfp4" and isinstance(weight, Stored):
            tensors = gpt_oss.tensors(key, weight)
        else:
            tensors = compressed_tensors.tensors(key, weight, scheme)
        return {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}


def used_inputs(format: str, asked: InputFormat | None, is_stack: bool = False) -> InputFormat:
    own = _INPUTS.get(format, "fp8")
    if is_stack and format == "int8":  # No grouped kernel takes INT8 inputs.
        return "none"
    by_default = format in ("fp8", "int8", "qserve")
    return own if asked == own or (asked is None and by_default) else "none"


def schemes_of(
    weights: Mapping[str, Quantized], inputs: Mapping[str, InputFormat | None]
) -> dict[str, Scheme]:
    """As few different ones as can be."""
    eight_bit: dict[str, list[BlockScaled]] = {}
    for weight in weights.values():
        if isinstance(weight, BlockScaled):
            eight_bit.setdefault(format_of(weight), []).append(weight)
    blocks = {format: _shared_block(alike) for format, alike in eight_bit.items()}
    four_bit = [weight for weight in weights.values() if isinstance(weight, Stored)]
    sizes = {weight.group_size for weight in four_bit if weight.group_size != weight.shape[-1]}

    def scheme(weight: Quantized, asked: InputFormat | None) -> Scheme:
        format = format_of(weight)
        used = used_inputs(format, asked)
        if isinstance(weight, Int4Weight):
            return Scheme(format, PER_CHANNEL if weight.group_scales is None else (1, GROUP), used)
        if not isinstance(weight, Stored):
            return Scheme(format, blocks[format], used)
        has_groups = format != "int4" or weight.group_size in sizes or weight.g_idx is not None
        block = (1, weight.group_size) if has_groups else PER_CHANNEL
        return Scheme(format, block, used, weight.zeros is not None, weight.g_idx is not None)

    return {key: scheme(weight, inputs[key]) for key, weight in weights.items()}


def _shared_block(weights: Sequence[BlockScaled]) -> Block:
    """One block that holds every weight's scales, as coarse as cutting and joining has left it."""
    blocks = {weight.block for weight in weights}
    # A weight that is stored `[K, N]` has its channels' scales along a row.
    is_whole = all(x.block[1] >= x.shape[-1] or x.block == (x.shape[-2], 1) for x in weights)
    if is_whole and (len(blocks) > 1 or 1 in min(blocks)):
        return PER_CHANNEL
    if len(blocks) == 1 or all(_fits(weight, max(blocks)) for weight in weights):
        return max(blocks)
    return common_block(weights)


def _fits(weight: BlockScaled, block: tuple[int, int]) -> bool:
    fine = math.gcd(block[0], weight.block[0]), math.gcd(block[1], weight.block[1])
    scales = (regridded(each, fine).scales for each in (weight, regridded(weight, block)))
    return torch.equal(*scales)
