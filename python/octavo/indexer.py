"""The sparse-attention indexer of DeepSeek-V3.2, which rates earlier tokens for each query:

    score[i, j] = key_scale[j] * sum over heads h of weights[i, h] * relu(q[i, h] . key[j])

Queries and keys are FP8 codes. A query's scales belong in its weights.
"""

import math

import torch
from torch import Tensor

from octavo import _native
from octavo._arguments import ScaleFormat, check_count, check_tensors, claim, scale_flags
from octavo._indexer_keys import Keys, Operands, key_pair, paged, ragged

__all__ = ["gather", "scores", "scores_paged", "select", "select_paged", "store"]

_MOST_SELECTED = 8192


def scores(
    q: Tensor,
    keys: Keys,
    weights: Tensor,
    starts: Tensor,
    ends: Tensor,
    *,
    max_length: int | None = None,
    out: Tensor | None = None,
    batch_invariant: bool = False,
    max_sms: int | None = None,
) -> Tensor:
    """Each row's scores, for its keys from `starts[i]` up to `ends[i]`, from column 0 on.

    Args:
        q: `[M, heads, width]`, with at most 64 heads and a width of 16, 32, ... or 128.
        keys: Codes of shape `[N, width]` and their `N` fp32 scales, for all requests end to end.
        weights: `[M, heads]`, in bf16, fp16 or fp32.
        max_length: The columns of a new result, by default `N`. Longer ranges are cut.
        out: A bf16, fp16 or fp32 matrix to fill. It is left alone beyond each row's length, where
            a new result, which is fp32, takes the time to hold minus infinity.
        batch_invariant: On an H100, rounds as `scores_paged` does, which for many rows is slower.
        max_sms: The most SMs that scoring occupies.
    """
    operands = ragged(q, keys, weights, starts, ends)
    capacity = math.prod(operands.keys.shape[:1])
    return _score(operands, capacity, max_length, out, batch_invariant, max_sms)


def scores_paged(
    q: Tensor,
    cache: Tensor,
    weights: Tensor,
    lengths: Tensor,
    block_table: Tensor,
    *,
    max_length: int | None = None,
    out: Tensor | None = None,
    batch_invariant: bool = False,
    max_sms: int | None = None,
) -> Tensor:
    """As `scores`, for the last `T` tokens of `B` requests whose keys are in a cache.

    Args:
        q: `[B, T, heads, width]`. The result and `weights` have `B * T` rows.
        cache: uint8 `[pages, page_keys, 1, width + 4]`. A page holds its codes, then its scales.
        lengths: `[B, T]`, or `[B]` for the last token, if each before it has one key fewer.
        block_table: `[B, max_pages]`. By default the result has a column for each key of those.
    """
    operands = paged(q, cache, weights, lengths, block_table)
    capacity = math.prod((*block_table.shape[1:], *cache.shape[1:2]))
    return _score(operands, capacity, max_length, out, batch_invariant, max_sms)


def select(
    q: Tensor,
    keys: Keys,
    weights: Tensor,
    starts: Tensor,
    ends: Tensor,
    k: int = 2048,
    *,
    max_length: int | None = None,
    out: Tensor | None = None,
    batch_invariant: bool = False,
    max_sms: int | None = None,
) -> Tensor:
    """The positions of each row's `k` best scores, counted from its start, as int32 `[M, k]`.

    They rise, and a row with fewer keys ends in -1. Ties go to the lower position, and NaN counts
    as minus infinity. `max_length` cuts longer ranges, and saves workspace and launches where `N`
    is far more than any row has. The other arguments are those of `scores`.
    """
    operands = ragged(q, keys, weights, starts, ends)
    return _select(operands, k, max_length, out, batch_invariant, max_sms)


def select_paged(
    q: Tensor,
    cache: Tensor,
    weights: Tensor,
    lengths: Tensor,
    block_table: Tensor,
    k: int = 2048,
    *,
    max_length: int | None = None,
    out: Tensor | None = None,
    batch_invariant: bool = False,
    max_sms: int | None = None,
) -> Tensor:
    """As `select`, with the arguments of `scores_paged`."""
    operands = paged(q, cache, weights, lengths, block_table)
    return _select(operands, k, max_length, out, batch_invariant, max_sms)


def store(
    keys: Tensor, cache: Tensor, slots: Tensor, *, scale_format: ScaleFormat = "fp32"
) -> None:
    """Quantises each row of `keys` as `octavo.quantize` does, into its slot of the cache.

    Slot `s` is place `s % page_keys` of page `s // page_keys`. A negative slot is skipped.
    """
    check_tensors(keys=keys, slots=slots)
    claim("cache", cache)
    _native.indexer_store(keys, slots, cache, scale_flags(scale_format, "row_major")[0])


def gather(
    cache: Tensor, block_table: Tensor, offsets: Tensor, out: Keys | int
) -> tuple[Tensor, Tensor]:
    """Copies request `r`'s first keys to the rows from `offsets[r]` up to `offsets[r + 1]`.

    `out` is the codes and scales to fill, or the number of rows for new ones. Rows of no request
    are not written. The result is what `scores` and `select` take as `keys`.
    """
    check_tensors(cache=cache, block_table=block_table, offsets=offsets)
    if isinstance(out, (int, torch.SymInt)):
        check_count("out", out)
        width = max(math.prod(cache.shape[-1:]) - 4, 0)
        out = (
            cache.new_empty((out, width), dtype=torch.float8_e4m3fn),
            cache.new_empty(out, dtype=torch.float32),
        )
    codes, scales = key_pair("out", out)
    claim("out.codes", codes)
    claim("out.scales", scales)
    column = scales[:, None] if scales.dim() == 1 else scales
    _native.indexer_gather(cache, block_table, offsets, codes, column)
    return codes, scales


def _score(
    operands: Operands,
    capacity: int,
    max_length: int | None,
    out: Tensor | None,
    batch_invariant: bool,
    max_sms: int | None,
) -> Tensor:
    if max_length is not None:
        check_count("max_length", max_length)
    columns = capacity if max_length is None else max_length
    if out is None:
        out = operands.q.new_full((operands.rows, columns), -math.inf, dtype=torch.float32)
    claim("out", out)
    if out.dim() != 2 or out.shape[1] < min(columns, capacity):
        raise ValueError(
            f"out: expected a matrix of at least {min(columns, capacity)} columns, "
            f"or a max_length that it has room for, got shape {list(out.shape)}"
        )
    _native.indexer_score(*operands, out[:, :columns], False, batch_invariant, max_sms or 0)
    return out


def _select(
    operands: Operands,
    k: int,
    max_length: int | None,
    out: Tensor | None,
    batch_invariant: bool,
    max_sms: int | None,
) -> Tensor:
    check_count("k", k)
    if k > _MOST_SELECTED:
        raise ValueError(f"k: expected at most {_MOST_SELECTED}, got {k}")
    if max_length is not None:
        check_count("max_length", max_length)
    rows = operands.rows
    if out is None:
        out = operands.q.new_empty((rows, k), dtype=torch.int32)
    claim("out", out)
    if out.shape != (rows, k):
        raise ValueError(f"out: expected shape {[rows, k]}, got {list(out.shape)}")
    _native.indexer_select(*operands, out, max_length, batch_invariant, max_sms or 0)
    return out
