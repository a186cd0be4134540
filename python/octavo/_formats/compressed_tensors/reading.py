"""A layer's tensors say how it is stored, and the first group that fits them says the rest."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from octavo._arguments import INDICES
from octavo._formats.compressed_tensors.groups import groups_of
from octavo._formats.files import TensorFiles
from octavo._formats.matrix import Quantized
from octavo._formats.scheme import Scheme
from octavo._formats.settings import Settings
from octavo._formats.source import (
    FP8,
    Source,
    e2m1_source,
    eight_bit,
    fitting_block,
    scaled_keys,
    with_transposes,
)
from octavo._formats.words import as_bytes, offset_integers, unpacked, words_for
from octavo._four_bit.stored import SYMMETRIC_ZERO, Stored, join_nibbles
from octavo._scales import scales_shape

_BITS = {"int4": 4, "int8": 8}
# The formats whose codes each type can hold, under the weight's own name and under `_packed`.
_UNPACKED = {FP8: ("fp8",), torch.int8: ("int4", "int8")}
_PACKED = {torch.int32: ("int4", "int8"), torch.uint8: ("mxfp4", "nvfp4")}


def sources(settings: Settings, files: TensorFiles) -> Iterator[Source]:
    groups = groups_of(settings)
    codes = {key: key for key, _ in scaled_keys(files)}
    codes |= {key.removesuffix("_packed"): key for key in files.entries if key.endswith("_packed")}
    for name, key in codes.items():
        holds = _UNPACKED if key == name else _PACKED
        formats = holds[files.expect_matrix(key, list(holds)).dtype]
        ranked = sorted(groups, key=lambda group: group.rank(name.removesuffix(".weight")))
        schemes = [group.scheme for group in ranked if group.scheme.format in formats]
        if not schemes:
            raise files.refusal(key, f"a group for {' or '.join(formats)} in {settings.path.name}")
        if formats[0] not in ("fp8", "int4"):
            yield _e2m1(files, name, schemes[0])
        else:
            yield _unpacked(files, name, schemes) if key == name else _packed(files, name, schemes)


def _e2m1(files: TensorFiles, name: str, scheme: Scheme) -> Source:
    divisor = f"{name}_global_scale"
    source = e2m1_source(files, f"{name}_packed", f"{name}_scale", divisor, scheme.input_format)

    def read(device: torch.device) -> Stored:
        weight = source.read(device)
        assert isinstance(weight, Stored)
        if weight.global_scale is None:
            return weight
        if not (factor := 1 / weight.global_scale).isfinite().all():
            raise files.refusal(divisor, "a scale that can divide, got 0")
        return replace(weight, global_scale=factor)

    return replace(source, name=name, read=read)


def _unpacked(files: TensorFiles, name: str, schemes: Sequence[Scheme]) -> Source:
    """A byte for each code, which is signed."""
    shape = files.entries[name].shape
    blocks = with_transposes([each.block for each in schemes])
    place, block = fitting_block(files, f"{name}_scale", shape, blocks)
    scheme = schemes[place % len(schemes)]
    keys = _keys(files, name, name, scheme)

    def read(device: torch.device) -> Quantized:
        codes = files.read(name, device)
        if scheme.format == "int4":
            if codes.min() < -SYMMETRIC_ZERO or codes.max() >= SYMMETRIC_ZERO:
                raise files.refusal(name, "4-bit codes, from -8 to 7")
            offset = join_nibbles((codes + SYMMETRIC_ZERO).view(torch.uint8))
            return _integers(files, keys, offset, shape, block, 4)
        if "zeros" in keys and files.read(keys["zeros"]).float().any():
            raise files.refusal(keys["zeros"], "symmetric 8-bit weights, as only INT4 takes zeros")
        if "g_idx" in keys:
            raise files.refusal(
                keys["g_idx"], "8-bit groups in order, as only INT4 takes act-order"
            )
        return eight_bit(files, name, codes, keys["scales"], block)

    is_packed = scheme.format == "int4"
    return Source(name, tuple(keys.values()), shape, read, scheme.input_format, is_packed)


def _packed(files: TensorFiles, name: str, schemes: Sequence[Scheme]) -> Source:
    key, shape_key = f"{name}_packed", f"{name}_shape"
    *rows, words = files.entries[key].shape
    files.expect(shape_key, INDICES, [len(rows) + 1])
    shape = tuple(files.read(shape_key).tolist())
    schemes = [each for each in schemes if words_for(shape[-1], _BITS[each.format]) == words]
    if not schemes or list(shape[:-1]) != rows:
        raise files.refusal(key, f"codes for shape {list(shape)}, got shape {[*rows, words]}")
    place, block = fitting_block(files, f"{name}_scale", shape, [each.block for each in schemes])
    scheme = schemes[place]
    keys, bits = _keys(files, name, key, scheme), _BITS[scheme.format]

    def read(device: torch.device) -> Quantized:
        codes = as_bytes(files.read(key, device), shape[-1], bits)
        return _integers(files, keys, codes, shape, block, bits)

    return Source(name, (*keys.values(), shape_key), shape, read, scheme.input_format, True)


def _keys(files: TensorFiles, name: str, codes: str, scheme: Scheme) -> dict[str, str]:
    keys = {"codes": codes, "scales": f"{name}_scale"}
    optional = {"zeros": ("zero_point", scheme.has_zeros), "g_idx": ("g_idx", scheme.has_g_idx)}
    for part, (suffix, is_needed) in optional.items():
        if is_needed or f"{name}_{suffix}" in files.entries:
            keys[part] = f"{name}_{suffix}"
            files.expect(keys[part])
    return keys


def _integers(
    files: TensorFiles,
    keys: dict[str, str],
    codes: Tensor,
    shape: Sequence[int],
    block: tuple[int, int],
    bits: int,
) -> Quantized:
    grid = scales_shape(shape, block)

    def for_each_channel(x: Tensor) -> Tensor:
        return x.flatten().expand(torch.Size(grid).numel()).view(grid).repeat_interleave(
            block[0], -2
        )[..., : shape[-2], :]  # fmt: skip

    tensors = {"codes": codes, "scales": for_each_channel(files.read(keys["scales"], codes.device))}
    if "g_idx" in keys:
        tensors["g_idx"] = files.read(keys["g_idx"], codes.device)
    if "zeros" in keys:
        tensors["zeros"] = for_each_channel(_zeros(files, keys["zeros"], grid, bits, codes.device))
    return offset_integers(files, keys, bits, block[1], shape, **tensors)


def _zeros(
    files: TensorFiles, key: str, grid: Sequence[int], bits: int, device: torch.device
) -> Tensor:
    """They are packed along N, or in early files signed and not packed."""
    *stack, rows, groups = grid
    if files.expect(key, [torch.int32, torch.int8]).dtype == torch.int32:
        files.expect(key, shape=(*stack, words_for(rows, bits), groups))
        return unpacked(files.read(key, device).mT, rows, bits).mT
    zeros = files.read(key, device)
    if zeros.numel() != torch.Size(grid).numel():
        files.expect(key, shape=grid)
    return (zeros.int() + (1 << (bits - 1))).to(torch.uint8)
