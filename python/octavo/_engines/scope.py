"""Whether Octavo may take the layers of the model that an engine is building, and why if not."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch

from octavo._devices import why_unusable
from octavo._formats.words import WIDTHS
from octavo._four_bit.order import LEAST_GROUP
from octavo._four_bit.stored import FORMATS
from octavo._weight import CODE_TYPES, ROW_ALIGNMENT


class DeclinedError(Exception):
    """Says why the engine must run a layer."""


@dataclass(frozen=True)
class Build:
    may_take_layers: bool
    is_outermost: bool  # A model with several modalities builds others within itself.
    reasons: set[str]


_build: ContextVar[Build | None] = ContextVar("octavo_build", default=None)


@contextmanager
def building(why_not: str | None) -> Iterator[Build]:
    outer = _build.get()
    may_take = why_not is None and (outer is None or outer.may_take_layers)
    build = Build(may_take, outer is None, outer.reasons if outer else set())
    token = _build.set(build)
    try:
        if why_not:
            declined(why_not)
        yield build
    finally:
        _build.reset(token)


def may_take_layers() -> bool:
    return (build := _build.get()) is not None and build.may_take_layers


def declined(reason: str) -> None:
    if build := _build.get():
        build.reasons.add(reason)


def why_not_platform(platform: Any, dtype: torch.dtype) -> str | None:
    if platform.is_cpu():
        return None
    if not platform.is_cuda():
        return f"Octavo does not run on {platform.device_name}"
    if dtype == torch.float32:
        return "Octavo is slow for float32 on a GPU"
    return why_unusable(torch.cuda.current_device())


def why_not_groups(size: int, cols: int) -> str | None:
    if size % LEAST_GROUP:
        return f"groups of {size} are not a multiple of {LEAST_GROUP}"
    if cols % size:
        return f"a shard of {cols} columns cuts a group of {size}"
    return None


def checked_groups(size: int, cols: int) -> int | None:
    """The engines write -1 for a group that has all of K, and Octavo `None`."""
    if size > 0 and (reason := why_not_groups(size, cols)):
        raise DeclinedError(reason)
    return size if size > 0 else None


def check_integers(bits: int, has_zeros: bool) -> None:
    if bits not in WIDTHS:
        raise DeclinedError(f"Octavo has no kernel for {bits}-bit weights")
    if has_zeros and bits != 4:
        raise DeclinedError("only 4-bit weights may have zeros")


def check_rows(format: str, cols: int) -> None:
    if format in CODE_TYPES and cols % ROW_ALIGNMENT:
        raise DeclinedError(f"rows of {cols} bytes would need a padded copy")


def check_nvfp4_groups(size: int) -> None:
    if size != FORMATS["nvfp4"].group_size:
        raise DeclinedError(f"NVFP4 has no groups of {size}")
