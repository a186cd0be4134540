"""Loads the compiled operators, and tells PyTorch's tracers what each returns."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import octavo


def _library() -> Path:
    # An editable install keeps the sources and the binary in different folders of the package.
    for folder in octavo.__path__:
        if (path := Path(folder) / "liboctavo_torch.so").exists():
            return path
    raise ImportError("Octavo's compiled library is missing; install the package with pip")


torch.ops.load_library(str(_library()))

ops = torch.ops.octavo
# Resolved once: looking up an overload costs a share of each call's few microseconds.
quantize = ops.quantize.default
dequantize = ops.dequantize.default
matmul = ops.matmul.default
matmul_out = ops.matmul_out.default
linear = ops.linear.default
linear_out = ops.linear_out.default


@torch.library.register_fake("octavo::quantize")
def _fake_quantize(
    x: Tensor, block_rows: int, block_cols: int, _floor: float, _ue8m0: bool, column_major: bool
) -> tuple[Tensor, Tensor]:
    shape = list(x.shape)
    shape[-1] = (shape[-1] + block_cols - 1) // block_cols
    if len(shape) > 1:
        shape[-2] = (shape[-2] + block_rows - 1) // block_rows
    codes = x.new_empty(x.shape, dtype=torch.float8_e4m3fn)
    if not column_major:
        return codes, x.new_empty(shape, dtype=torch.float32)
    strides: list[int] = []
    rows = 1
    for size in reversed(shape[:-1]):
        strides.insert(0, rows)
        rows *= torch.sym_max(size, 1)
    return codes, x.new_empty_strided(shape, [*strides, (rows + 3) // 4 * 4], dtype=torch.float32)


@torch.library.register_fake("octavo::dequantize")
def _fake_dequantize(codes: Tensor, *rest: Any) -> Tensor:
    return codes.new_empty(codes.shape, dtype=rest[-1])


@torch.library.register_fake("octavo::matmul")
def _fake_matmul(a: Tensor, _scales: Tensor, _rows: int, _cols: int, *layer: Any) -> Tensor:
    return _fake_linear(a, *layer)  # type: ignore[no-any-return]


@torch.library.register_fake("octavo::linear")
def _fake_linear(x: Tensor, weight: Tensor, *rest: Any) -> Tensor:
    return x.new_empty((*x.shape[:-1], weight.shape[0]), dtype=rest[-1])


@torch.library.register_fake("octavo::matmul_out")
@torch.library.register_fake("octavo::linear_out")
def _fake_out(*_: object) -> None:
    return None
