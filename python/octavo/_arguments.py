"""Checks on Python-level arguments. Shapes, types and devices are checked in C++."""

from collections.abc import Sequence
from typing import Literal, Protocol

import torch
from torch import SymInt, Tensor

Block = int | Sequence[int | None] | None
ScaleFormat = Literal["fp32", "ue8m0"]
ScaleLayout = Literal["row_major", "column_major"]

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
INDICES = (torch.int32, torch.int64)


class OnDevice(Protocol):
    @property
    def device(self) -> torch.device: ...


def wrong_type(name: str, expected: str, value: object) -> TypeError:
    return TypeError(f"{name}: expected {expected}, got {type(value).__name__}")


def check_choice(name: str, value: object, choices: tuple[object, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name}: expected {' or '.join(map(repr, choices))}, got {value!r}")


def check_count(name: str, value: object) -> None:
    if not isinstance(value, (int, SymInt)):
        raise wrong_type(name, "an integer", value)
    if value < 0:
        raise ValueError(f"{name}: expected at least 0, got {value}")


def check_tensors(**arguments: object) -> None:
    for name, value in arguments.items():
        if not isinstance(value, Tensor):
            raise wrong_type(name, "a tensor", value)


def tensor_pair(name: str, pair: object) -> tuple[Tensor, Tensor]:
    if isinstance(pair, (tuple, list)) and len(pair) == 2:
        codes, scales = pair
        if isinstance(codes, Tensor) and isinstance(scales, Tensor):
            return codes, scales
    raise wrong_type(name, "a pair of codes and scales", pair)


def check_tensor(
    name: str, tensor: Tensor, shape: list[int], dtypes: tuple[torch.dtype, ...]
) -> None:
    if list(tensor.shape) != shape:
        raise ValueError(f"{name}: expected shape {shape}, got {list(tensor.shape)}")
    check_choice(name, tensor.dtype, dtypes)


def check_devices(**arguments: OnDevice) -> None:
    (first_name, first), *others = arguments.items()
    for name, each in others:
        if each.device != first.device:
            raise ValueError(
                f"{name}: expected a tensor on {first.device} like {first_name}, "
                f"got one on {each.device}"
            )


def check_matrices(name: str, x: Tensor) -> None:
    if x.dim() not in (2, 3):
        raise ValueError(f"{name}: expected shape [N, K] or [E, N, K], got {list(x.shape)}")


def scale_flags(scale_format: ScaleFormat, scale_layout: ScaleLayout) -> tuple[bool, bool]:
    """The two choices as the operators take them."""
    check_choice("scale_format", scale_format, ("fp32", "ue8m0"))
    check_choice("scale_layout", scale_layout, ("row_major", "column_major"))
    return scale_format == "ue8m0", scale_layout == "column_major"


def claim(name: str, out: Tensor, out_dtype: torch.dtype | None = None) -> None:
    """Checks what C++ cannot see of a tensor that it writes, and tells autograd that it changes."""
    if not isinstance(out, Tensor):
        raise wrong_type(name, "a tensor", out)
    if out_dtype is not None and out.dtype != out_dtype:
        raise ValueError(f"{name}: expected {out_dtype} as out_dtype asks, got {out.dtype}")
    if out.requires_grad and torch.is_grad_enabled():
        raise ValueError(
            f"{name}: expected a tensor that needs no gradient, as Octavo computes none"
        )
    if not torch.compiler.is_compiling():  # The compiler does both of these itself.
        if out.is_neg():
            raise ValueError(f"{name}: expected a plain tensor, got a lazily negated view")
        torch.autograd.graph.increment_version(out)


def resolve_block(block: Block, shape: Sequence[int], name: str = "block") -> tuple[int, int]:
    """`B` means `(1, B)`, and `None` the whole axis."""
    if type(block) is int and block > 0:  # The usual case, kept quick.
        return 1, block
    sizes = block if isinstance(block, (tuple, list)) else (1, block)
    if len(sizes) != 2:
        raise ValueError(f"{name}: expected a width or (rows, cols), got {block!r}")
    rows, cols = sizes
    return _resolve_size(name, rows, shape, -2), _resolve_size(name, cols, shape, -1)


def _resolve_size(name: str, size: object, shape: Sequence[int], axis: int) -> int:
    if size is None:
        return max(shape[axis], 1) if len(shape) >= -axis else 1
    if not isinstance(size, (int, SymInt)):
        raise wrong_type(name, "integers or None", size)
    if size < 1:
        raise ValueError(f"{name}: expected positive sizes, got {size}")
    return size  # type: ignore[return-value]
