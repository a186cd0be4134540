"""The layouts that DeepGEMM asks of its callers. Octavo itself reads scales of any strides."""

from collections.abc import Callable, Sequence
from typing import NoReturn

import torch
from torch import Tensor

from octavo._arguments import check_tensor, check_tensors
from octavo._scales import column_major, scales_shape
from octavo.compat.deep_gemm._absent import refusal
from octavo.compat.deep_gemm._settings import BLOCK, settings
from octavo.compat.deep_gemm.utils.math import align


def get_tma_aligned_size(x: int, element_size: int) -> int:
    return align(x, 16 // element_size)


def get_mn_major_tma_aligned_tensor(sf: Tensor) -> Tensor:
    """The scales with each column's together, padded to 16 bytes."""
    check_tensors(sf=sf)
    if sf.dim() < 2:
        raise ValueError(f"sf: expected 2 or more axes, got shape {list(sf.shape)}")
    return sf if sf.stride()[-2:] == (1, align(sf.shape[-2], 4)) else column_major(sf, padding=4)


def transform_sf_into_required_layout(
    sf: Tensor,
    mn: int,
    k: int,
    recipe: Sequence[int],
    num_groups: int | None = None,
    is_sfa: bool | None = None,
    disable_ue8m0_cast: bool = False,
    psum_layout: Tensor | None = None,
) -> Tensor:
    """`recipe` is this operand's block, or else both operands' heights and then their width."""
    check_tensors(sf=sf)
    if len(recipe) not in (2, 3) or min(recipe) < 1:
        raise ValueError(f"recipe: expected 2 or 3 positive sizes, got {recipe!r}")
    rows = recipe[0 if is_sfa else -2]
    stack = [] if num_groups is None else [num_groups]
    check_tensor("sf", sf, scales_shape([*stack, mn, k], (rows, recipe[-1])), (torch.float32,))
    return get_mn_major_tma_aligned_tensor(sf) if rows == 1 else sf


def set_mk_alignment_for_contiguous_layout(value: int) -> None:
    """Says on what multiples of rows the experts of a contiguous layout start."""
    if value < 1:
        raise ValueError(f"value: expected a positive number of rows, got {value}")
    settings.alignment = value


def get_mk_alignment_for_contiguous_layout() -> int:
    return settings.alignment


def get_theoretical_mk_alignment_for_contiguous_layout(
    expected_m: int | None = None, num_groups: int | None = None
) -> int:
    """The fastest one, whatever the batch: Octavo spends no products on padding."""
    return BLOCK


get_m_alignment_for_contiguous_layout = get_mk_alignment_for_contiguous_layout


def __getattr__(name: str) -> Callable[..., NoReturn]:
    return refusal(__name__, name)
