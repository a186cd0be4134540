"""Loads the compiled operators, and tells PyTorch's tracers what each returns."""

import re
from collections.abc import Callable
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


def _caller(operator: Callable[..., object]) -> Callable[..., Any]:
    def call(*arguments: object) -> object:
        try:
            return operator(*arguments)
        except RuntimeError as error:
            # Some PyTorch versions pass on a refused argument as ValueError, and others do not.
            if re.match(r"[\w.]+: expected ", str(error)):
                raise ValueError(str(error)) from None
            raise

    return call


# Each overload is looked up once, as that costs a share of a call's few microseconds.
quantize = _caller(ops.quantize.default)
dequantize = _caller(ops.dequantize.default)
matmul = _caller(ops.matmul.default)
matmul_out = _caller(ops.matmul_out.default)
linear = _caller(ops.linear.default)
linear_out = _caller(ops.linear_out.default)
list_plans = _caller(ops.list_plans.default)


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
    rows: Any = 1  # An int, or a symbol for one.
    for size in reversed(shape[:-1]):
        strides.insert(0, rows)
        rows *= torch.sym_max(size, 1)
    return codes, x.new_empty_strided(shape, [*strides, (rows + 3) // 4 * 4], dtype=torch.float32)


def _check_devices(names: str, *arguments: object) -> None:
    """One meta tensor among real ones brings a call here, and must not yield garbage."""
    named = zip(names.split(), arguments, strict=False)
    (first_name, first), *others = [(name, x) for name, x in named if isinstance(x, Tensor)]
    for name, tensor in others:
        if tensor.device != first.device:
            raise ValueError(
                f"{name}: expected a tensor on {first.device} like {first_name}, "
                f"got one on {tensor.device}"
            )


def _fake_dequantize(
    codes: Tensor, scales: Tensor, _rows: int, _cols: int, dtype: torch.dtype
) -> Tensor:
    _check_devices("x.codes x.scales", codes, scales)
    return codes.new_empty(codes.shape, dtype=dtype)


def _fake_product(x: Tensor, default: torch.dtype, weight: Tensor, *rest: Any) -> Tensor | None:
    _scales, _rows, _cols, result, *_options = rest
    if isinstance(result, Tensor):
        return None
    return x.new_empty((*x.shape[:-1], weight.shape[0]), dtype=result or default)


def _fake_matmul(a: Tensor, scales: Tensor, _rows: int, _cols: int, *layer: Any) -> Tensor | None:
    _check_devices("a.codes a.scales b.codes b.scales _ _ out bias", a, scales, *layer)
    return _fake_product(a, torch.bfloat16, *layer)


def _fake_linear(x: Tensor, *layer: Any) -> Tensor | None:
    _check_devices("x weight.codes weight.scales _ _ out bias", x, *layer)
    return _fake_product(x, x.dtype, *layer)


_registrations = torch.library.Library("octavo", "FRAGMENT")
_fakes: dict[str, Callable[..., Any]] = {
    "quantize": _fake_quantize,
    "dequantize": _fake_dequantize,
    "matmul": _fake_matmul,
    "matmul_out": _fake_matmul,
    "linear": _fake_linear,
    "linear_out": _fake_linear,
}
for _name, _fake in _fakes.items():
    torch.library.register_fake(f"octavo::{_name}", _fake, lib=_registrations)
    # By default a result would join the autograd graph, and keep an unquantised weight alive.
    _registrations.impl(_name, torch.library.fallthrough_kernel, "Autograd")
