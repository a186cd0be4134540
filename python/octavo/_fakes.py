"""Tells PyTorch's tracers what each operator returns."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from octavo._arguments import check_devices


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
    check_devices(**{name: x for name, x in named if isinstance(x, Tensor)})


def _fake_dequantize(
    codes: Tensor, scales: Tensor, _rows: int, _cols: int, dtype: torch.dtype
) -> Tensor:
    _check_devices("x.codes x.scales", codes, scales)
    return codes.new_empty(codes.shape, dtype=dtype)


def _new_product(
    x: Tensor, channels: int, result: Tensor | torch.dtype | None, default: torch.dtype
) -> Tensor | None:
    if isinstance(result, Tensor):
        return None
    return x.new_empty((*x.shape[:-1], channels), dtype=result or default)


def _weight_names(name: str) -> str:
    return f"{name}.codes {name}.scales {name}.group_scales {name}.zeros _ _ _ _ _"


def _channels(codes: Tensor, *weight: Any) -> int:
    """Packed codes are padded, and come with their weight's own shape."""
    _scales, _group_scales, _zeros, _format, rows = weight[:5]
    return rows or codes.shape[-2]


def _fake_matmul(a: Tensor, *rest: Any) -> Tensor | None:
    _check_devices(f"a.codes a.scales a.sums _ _ {_weight_names('b')} out bias _ _ _ c", a, *rest)
    return _new_product(a, _channels(*rest[4:]), rest[13], torch.bfloat16)


def _fake_linear(x: Tensor, *rest: Any) -> Tensor | None:
    _check_devices(f"x {_weight_names('weight')} _ out bias", x, *rest)
    return _new_product(x, _channels(*rest), rest[10], x.dtype)


def _fake_silu_mul(
    gate_up: Tensor, counts: Tensor | None, _limit: float | None, *layout: Any
) -> tuple[Tensor, Tensor]:
    _check_devices("gate_up counts", gate_up, counts)
    return _fake_quantize(gate_up[..., : gate_up.shape[-1] // 2], 1, *layout)


def _fake_rms_norm(
    x: Tensor, weight: Tensor, residual: Tensor | None, _epsilon: float, *layout: Any
) -> tuple[Tensor, Tensor]:
    _check_devices("x weight residual", x, weight, residual)
    return _fake_quantize(x, 1, *layout)


def _fake_grouped(a: Tensor, scales: Tensor | None, *rest: Any) -> Tensor | None:
    inputs, usual = ("a", a.dtype) if scales is None else ("a.codes", torch.bfloat16)
    names = f"{inputs} a.scales a.sums _ _ {_weight_names('b')} out counts starts offsets row_ids"
    _check_devices(names, a, scales, *rest)
    return _new_product(a, _channels(*rest[3:]), rest[12], usual)


def _fake_moe_checks(*arguments: Any) -> None:
    weights = f"{_weight_names('gate_up')} {_weight_names('down')}"
    names = f"x x.scales _ expert_ids expert_weights {weights} gate_up_bias down_bias expert_map"
    _check_devices(names, *arguments)
    _check_devices("x out", arguments[0], arguments[-1])


def _fake_moe(x: Tensor, scales: Tensor | None, cols: int, ids: Tensor, *rest: Any) -> Tensor:
    _fake_moe_checks(x, scales, cols, ids, *rest)
    *_, combine, _batch_invariant, _max_sms, dtype = rest
    shape = x.shape if combine else (*ids.shape, x.shape[-1])
    return x.new_empty(shape, dtype=dtype or (x.dtype if scales is None else torch.bfloat16))


def _fake_int8(
    x: Tensor, _floor: float, _sums: Tensor | None, dtype: torch.dtype | None
) -> tuple[Tensor, Tensor]:
    scales = x.new_empty((*x.shape[:-1], 1), dtype=dtype or torch.float32)
    return x.new_empty(x.shape, dtype=torch.int8), scales


def _fake_silu_mul_int8(gate_up: Tensor, _limit: float | None, *rest: Any) -> tuple[Tensor, Tensor]:
    return _fake_int8(gate_up[..., : gate_up.shape[-1] // 2], *rest)


def _fake_rms_norm_int8(
    x: Tensor, weight: Tensor, residual: Tensor | None, _epsilon: float, *rest: Any
) -> tuple[Tensor, Tensor]:
    _check_devices("x weight residual", x, weight, residual)
    return _fake_int8(x, *rest)


def _fake_move(*arguments: Any) -> None:
    _check_devices("records channel_scales _ _ _ codes scales zeros global_scales", *arguments)


def _fake_padding(layout: Tensor, experts: int, alignment: int, d: Tensor, _clears: bool) -> Tensor:
    _check_devices("d grouped_layout", d, layout)
    return d.new_empty((2, experts if alignment > 0 else 0), dtype=torch.int32)


def _fake_scoring(*arguments: Any) -> None:
    keys = "cache _ block_table lengths"
    if arguments[3] is not None:
        keys = "keys.codes keys.scales starts ends"
    _check_devices(f"q weights {keys} out", *arguments)


FAKES: dict[str, Callable[..., Any]] = {
    "quantize": _fake_quantize,
    "dequantize": _fake_dequantize,
    "silu_mul_quantize": _fake_silu_mul,
    "rms_norm_quantize": _fake_rms_norm,
    "matmul": _fake_matmul,
    "matmul_out": _fake_matmul,
    "linear": _fake_linear,
    "linear_out": _fake_linear,
    "grouped_matmul": _fake_grouped,
    "grouped_matmul_out": _fake_grouped,
    "moe": _fake_moe,
    "moe_out": _fake_moe_checks,
    "moe_in_place": _fake_moe_checks,
    "check_moe": _fake_moe_checks,
    "repack": _fake_move,
    "unpack": _fake_move,
    "quantize_int8": _fake_int8,
    "silu_mul_quantize_int8": _fake_silu_mul_int8,
    "rms_norm_quantize_int8": _fake_rms_norm_int8,
    "prepare_padding": _fake_padding,
    "indexer_score": _fake_scoring,
    "indexer_select": _fake_scoring,
    "indexer_store": partial(_check_devices, "keys slots cache"),
    "indexer_gather": partial(_check_devices, "cache block_table offsets out.codes out.scales"),
}
