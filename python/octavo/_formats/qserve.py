"""QServe's W4A8. Its own files have no entry in their config."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from octavo._formats.files import TensorFiles
from octavo._formats.scheme import Scheme
from octavo._formats.settings import Settings
from octavo._formats.source import Source, sibling
from octavo._int4.weight import STORED_NAMES, Int4Weight
from octavo._operands import InputFormat

METHODS = ("qoq",)


def sources(settings: Settings, files: TensorFiles) -> Iterator[Source]:
    settings.choice("wbits", 4, None)
    settings.choice("group_size", 128, -1, None)
    inputs: InputFormat | None = "none" if settings.content.get("abits") == 16 else None
    for key, entry in files.entries.items():
        if key.endswith(".qweight") and (entry.dtype == torch.int8 or settings.content):
            yield _source(files, key, inputs)


def _source(files: TensorFiles, key: str, inputs: InputFormat | None) -> Source:
    """Its shape is the padded one, as nothing stored gives the weight's own."""
    rows, width = files.expect_matrix(key, [torch.int8], 2).shape
    stored = {part: sibling(key, name) for part, name in STORED_NAMES.items()}
    per_channel = stored["zeros"] in files.entries and stored["group_scales"] not in files.entries
    parts = ["packed", "scales", *(["zeros"] if per_channel else ["group_scales", "group_zeros"])]

    def read(device: torch.device) -> Int4Weight:
        given: dict[str, Any] = {part: files.read(stored[part], device) for part in parts}
        try:
            weight = Int4Weight(**given)
        except ValueError as error:
            part, _, expected = str(error).partition(": expected ")
            raise files.refusal(stored.get(part.removeprefix("weight."), key), expected) from None
        if not weight.scales.isfinite().all():
            raise files.refusal(stored["scales"], "finite scales, got NaN or infinity")
        return weight

    keys = tuple(each for each in stored.values() if each in files.entries)
    return Source(sibling(key, "weight"), keys, (rows, 2 * width), read, inputs, is_packed=True)


def config(scheme: Scheme, unquantized: Sequence[str]) -> dict[str, Any]:
    inputs = {} if scheme.input_format == "int8" else {"abits": 16}
    settings = {"quant_method": "qoq", "wbits": 4, "group_size": scheme.block[1] or -1}
    return settings | inputs | {"modules_to_not_convert": list(unquantized)}


def tensors(key: str, weight: Int4Weight) -> dict[str, Tensor]:
    parts = {sibling(key, name): getattr(weight, part) for part, name in STORED_NAMES.items()}
    return {name: tensor for name, tensor in parts.items() if tensor is not None}
