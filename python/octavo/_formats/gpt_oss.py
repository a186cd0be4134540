"""gpt-oss's stacks of MXFP4 experts, whose codes have an axis for the groups."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from octavo._formats.files import TensorFiles
from octavo._formats.settings import Settings
from octavo._formats.source import Source, four_bit
from octavo._four_bit.stored import Stored

METHODS = ("mxfp4",)
_GROUP_BYTES = 16


def sources(_: Settings, files: TensorFiles) -> Iterator[Source]:
    for key in files.entries:
        if key.endswith("_blocks"):
            yield _source(files, key.removesuffix("_blocks"))


def _source(files: TensorFiles, name: str) -> Source:
    keys = {"codes": f"{name}_blocks", "scales": f"{name}_scales"}
    grid = files.expect_matrix(keys["scales"], [torch.uint8, torch.float8_e8m0fnu]).shape
    files.expect(keys["codes"], [torch.uint8], (*grid, _GROUP_BYTES))
    shape = (*grid[:-1], grid[-1] * 2 * _GROUP_BYTES)

    def read(device: torch.device) -> Stored:
        codes, scales = (files.read(key, device) for key in keys.values())
        return four_bit(files, keys, "mxfp4", None, shape, codes=codes.flatten(-2), scales=scales)

    return Source(name, tuple(keys.values()), shape, read, "none", is_packed=True)


def config(unquantized: Sequence[str]) -> dict[str, Any]:
    return {"quant_method": "mxfp4", "modules_to_not_convert": list(unquantized)}


def tensors(key: str, weight: Stored) -> dict[str, Tensor]:
    blocks = weight.codes.unflatten(-1, (-1, _GROUP_BYTES))
    return {f"{key}_blocks": blocks, f"{key}_scales": weight.scales}
