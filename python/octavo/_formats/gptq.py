"""GPTQ's tensors, in both versions, and AutoRound's use of them and of AWQ's."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from octavo._arguments import FLOATS, INDICES
from octavo._formats import awq
from octavo._formats.files import TensorFiles
from octavo._formats.matrix import Quantized
from octavo._formats.settings import Settings
from octavo._formats.source import Source, fitting_block, sibling
from octavo._formats.words import WIDTHS, as_bytes, offset_integers, unpacked, words_for

METHODS = ("gptq", "auto-round", "intel/auto-round")
_VERSIONS = {"gptq": 1, "gptq_v2": 2}
_AUTO_ROUND_VERSIONS = {"auto_round:auto_gptq": 1, "auto_round": 2, "auto_round:gptqmodel": 2}
_AUTO_ROUND_AWQ = "auto_round:auto_awq"
_ONES = {4: 0x1111_1111, 8: 0x0101_0101}


def sources(settings: Settings, files: TensorFiles) -> Iterator[Source]:
    """Some layers may have another width or group size, which their shapes then show."""
    others = settings.sections("dynamic") + settings.sections("extra_config")
    bits, group_size = settings.choice("bits", *WIDTHS), settings.group_size("group_size", 128)
    widths = {bits, *(each.choice("bits", *WIDTHS, 16, 32, default=bits) for each in others)}
    sizes = [group_size, *{each.group_size("group_size", group_size) for each in others}]
    if settings.choice("quant_method", *METHODS, default="gptq") == "gptq":
        key = settings.first_of("checkpoint_format", "format")
        settings.choice("is_marlin_format", False, None)
        version = _VERSIONS[settings.choice(key, *_VERSIONS, default="gptq")]
    else:
        settings.choice("data_type", "int", "int_sym", "int_asym", None)
        packing = settings.choice(
            settings.first_of("packing_format", "backend"),
            *_AUTO_ROUND_VERSIONS, _AUTO_ROUND_AWQ, default="auto_round:auto_gptq",
        )  # fmt: skip
        if packing == _AUTO_ROUND_AWQ:
            yield from awq.sources_in_groups(files, sizes)
            return
        version = _AUTO_ROUND_VERSIONS[packing]
    is_symmetric = settings.choice("sym", True, False, default=True)
    for key in files.entries:
        if key.endswith(".qweight"):
            yield _source(files, key, sorted(widths & {*WIDTHS}), sizes, version, is_symmetric)


def _source(
    files: TensorFiles,
    key: str,
    widths: Sequence[int],
    group_sizes: Sequence[int | None],
    version: int,
    is_symmetric: bool,
) -> Source:
    keys = {"codes": key, "scales": sibling(key, "scales"), "zeros": sibling(key, "qzeros")}
    height, n = files.expect_matrix(key, [torch.int32], 2).shape
    zero_words = files.expect_matrix(keys["zeros"], [torch.int32], 2).shape[1]
    bits = next((each for each in widths if words_for(n, each) == zero_words), widths[0])
    k = height * 32 // bits
    if (g_idx := sibling(key, "g_idx")) in files.entries:
        keys["g_idx"], k = g_idx, max(files.expect(g_idx, INDICES).shape, default=0)
        files.expect(key, shape=(words_for(k, bits), n))
    _, (size, _) = fitting_block(files, keys["scales"], (k, n), [(g, 1) for g in group_sizes])
    groups = -(-k // size)
    files.expect(keys["scales"], FLOATS, (groups, n))
    files.expect(keys["zeros"], shape=(groups, words_for(n, bits)))

    def read(device: torch.device) -> Quantized:
        tensors = {part: files.read(name, device) for part, name in keys.items()}
        tensors["codes"] = as_bytes(tensors["codes"].T, k, bits)
        tensors["scales"] = tensors["scales"].T
        tensors["zeros"] = _zeros(tensors["zeros"], n, bits, version, is_symmetric).T
        return offset_integers(files, keys, bits, size, (n, k), **tensors)

    return Source(sibling(key, "weight"), tuple(keys.values()), (n, k), read, "none", True)


def _zeros(words: Tensor, n: int, bits: int, version: int, is_symmetric: bool) -> Tensor:
    stored, middle = unpacked(words, n, bits), 1 << (bits - 1)
    # Some files name the wrong version, and symmetric zeros can only mean one thing.
    if is_symmetric and ((stored == middle).all() or (stored == middle - 1).all()):
        return torch.full_like(stored, middle)
    # Version 1 took the ones from the whole word, so a zero of 0 borrowed from its neighbour.
    return stored if version == 2 else unpacked((words.long() + _ONES[bits]).int(), n, bits)
