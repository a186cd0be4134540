"""AWQ's GEMM layout, which packs codes along N."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from octavo._arguments import FLOATS
from octavo._formats.files import TensorFiles
from octavo._formats.settings import Settings
from octavo._formats.source import Source, fitting_block, four_bit, sibling
from octavo._formats.words import as_bytes, packed_nibbles
from octavo._four_bit.stored import Stored, join_nibbles, split_nibbles

METHODS = ("awq",)


def sources(settings: Settings, files: TensorFiles) -> Iterator[Source]:
    settings.choice(settings.first_of("bits", "w_bit"), 4, None)
    settings.choice(settings.first_of("version", "format"), "gemm", None)
    settings.choice("zero_point", True, None)
    size = settings.group_size(settings.first_of("group_size", "q_group_size"), 128)
    return sources_in_groups(files, [size])


def sources_in_groups(files: TensorFiles, sizes: Sequence[int | None]) -> Iterator[Source]:
    return (_source(files, key, sizes) for key in files.entries if key.endswith(".qweight"))


def _source(files: TensorFiles, key: str, group_sizes: Sequence[int | None]) -> Source:
    keys = {"codes": key, "scales": sibling(key, "scales"), "zeros": sibling(key, "qzeros")}
    k, words = files.expect_matrix(key, [torch.int32], 2).shape
    n = 8 * words
    _, (size, _) = fitting_block(files, keys["scales"], (k, n), [(g, 1) for g in group_sizes])
    groups = -(-k // size)
    files.expect(keys["scales"], FLOATS, (groups, n))
    files.expect(keys["zeros"], [torch.int32], (groups, words))

    def read(device: torch.device) -> Stored:
        codes, scales, zeros = (files.read(name, device) for name in keys.values())
        return four_bit(
            files, keys, "int4", size, (n, k),
            codes=join_nibbles(by_channel(codes)), scales=scales.T, zeros=by_channel(zeros),
        )  # fmt: skip

    return Source(sibling(key, "weight"), tuple(keys.values()), (n, k), read, "none", True)


def by_channel(words: Tensor) -> Tensor:
    """A row for each channel. A word has its four even channels, and then its four odd ones."""
    n = 8 * words.shape[-1]
    nibbles: Tensor = split_nibbles(as_bytes(words, n, 4), n).unflatten(-1, (-1, 2, 4))
    return nibbles.movedim(-4, -1).transpose(-3, -2).flatten(-4, -2)


def words_of(codes: Tensor) -> Tensor:
    """The inverse of `by_channel`."""
    return packed_nibbles(codes.mT.unflatten(-1, (-1, 4, 2)).mT.flatten(-3))
