"""Checks on Python-level arguments. Shapes, types and devices are checked in C++."""

from collections.abc import Sequence

from torch import SymInt

Block = int | Sequence[int | None] | None


def wrong_type(name: str, expected: str, value: object) -> TypeError:
    return TypeError(f"{name}: expected {expected}, got {type(value).__name__}")


def check_choice(name: str, value: object, choices: tuple[object, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name}: expected {' or '.join(map(repr, choices))}, got {value!r}")


def resolve_block(block: Block, shape: Sequence[int]) -> tuple[int, int]:
    """`B` means `(1, B)`, and `None` the whole axis."""
    if type(block) is int and block > 0:  # The usual case, kept quick.
        return 1, block
    sizes = block if isinstance(block, (tuple, list)) else (1, block)
    if len(sizes) != 2:
        raise ValueError(f"block: expected a width or (rows, cols), got {block!r}")
    rows, cols = sizes
    return _resolve_size(rows, shape, -2), _resolve_size(cols, shape, -1)


def _resolve_size(size: object, shape: Sequence[int], axis: int) -> int:
    if size is None:
        return max(shape[axis], 1) if len(shape) >= -axis else 1
    if not isinstance(size, (int, SymInt)):
        raise wrong_type("block", "integers or None", size)
    if size < 1:
        raise ValueError(f"block: expected positive sizes, got {size}")
    return size  # type: ignore[return-value]
