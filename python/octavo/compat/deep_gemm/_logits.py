"""The indexer's scores, by the calls of DeepGEMM 2.6 and of 2.9."""

import math
from typing import Any

import torch
from torch import Tensor

from octavo import _native
from octavo._arguments import FLOATS, check_choice, check_count, check_tensors
from octavo._indexer_keys import Operands, paged, ragged
from octavo.compat.deep_gemm._absent import for_blackwell
from octavo.compat.deep_gemm._settings import settings
from octavo.compat.deep_gemm.utils.math import align

_Query = Tensor | tuple[Tensor, Tensor | None]


def fp8_mqa_logits(
    q: _Query,
    kv: tuple[Tensor, Tensor],
    weights: Tensor,
    cu_seq_len_k_start: Tensor,
    cu_seq_len_k_end: Tensor,
    clean_logits: bool | None = None,
    max_seqlen_k: int = 0,
    logits_dtype: torch.dtype = torch.float32,
    schedule_meta: Tensor | None = None,
) -> Tensor:
    """Key `j` is in column `j`, or with `max_seqlen_k` in column `j - start`.

    Other columns hold anything, or minus infinity if cleaned. By default only the first form is.
    """
    check_count("max_seqlen_k", max_seqlen_k)
    operands = ragged(_codes(q), kv, weights, cu_seq_len_k_start, cu_seq_len_k_end)
    by_key = max_seqlen_k == 0
    columns = max_seqlen_k or math.prod(operands.keys.shape[:1])
    cleans = by_key if clean_logits is None else clean_logits
    return _logits(operands, columns, logits_dtype, cleans, by_key)


def fp8_fp4_mqa_logits(
    q: _Query,
    kv: tuple[Tensor, Tensor],
    weights: Tensor,
    cu_seq_len_k_start: Tensor,
    cu_seq_len_k_end: Tensor,
    *rest: Any,
    **options: Any,
) -> Tensor:
    """As `fp8_mqa_logits`. 2.9 has no `clean_logits` before `max_seqlen_k`."""
    first = q, kv, weights, cu_seq_len_k_start, cu_seq_len_k_end
    return fp8_mqa_logits(*first, *_as_older(rest), **options)


def fp8_paged_mqa_logits(
    q: _Query,
    kv_cache: Tensor,
    weights: Tensor,
    context_lens: Tensor,
    block_table: Tensor,
    schedule_meta: Tensor,
    max_context_len: int,
    clean_logits: bool | None = False,
    logits_dtype: torch.dtype = torch.float32,
    indices: Tensor | None = None,
) -> Tensor:
    """All of a request's rows are scored as far as its last, unless they are cleaned."""
    check_count("max_context_len", max_context_len)
    codes = _codes(q)
    check_tensors(context_lens=context_lens)
    if not clean_logits and codes.dim() == 4 and context_lens.dim() in (1, 2):
        last = context_lens[:, None] if context_lens.dim() == 1 else context_lens[:, -1:]
        context_lens = last.expand(-1, codes.shape[1])
    operands = paged(codes, kv_cache, weights, context_lens, block_table)
    return _logits(operands, max_context_len, logits_dtype, bool(clean_logits), by_key=False)


def fp8_fp4_paged_mqa_logits(
    q: _Query,
    kv_cache: Tensor,
    weights: Tensor,
    context_lens: Tensor,
    block_table: Tensor,
    schedule_meta: Tensor,
    max_context_len: int,
    *rest: Any,
    **options: Any,
) -> Tensor:
    """As `fp8_paged_mqa_logits`. 2.9 has no `clean_logits` before `logits_dtype`."""
    first = q, kv_cache, weights, context_lens, block_table, schedule_meta, max_context_len
    return fp8_paged_mqa_logits(*first, *_as_older(rest), **options)


def get_paged_mqa_logits_metadata(
    context_lens: Tensor, block_kv: int, num_sms: int, indices: Tensor | None = None
) -> Tensor:
    """A tensor of the usual shape, which nothing reads: the kernel finds its own schedule."""
    check_tensors(context_lens=context_lens)
    check_count("num_sms", num_sms)
    return context_lens.new_empty((num_sms + 1, 2), dtype=torch.int32)


def get_mqa_logits_metadata(
    cu_seq_len_k_start: Tensor, cu_seq_len_k_end: Tensor, num_kv_tokens: int, num_heads: int
) -> Tensor:
    """Nothing reads this either."""
    check_tensors(cu_seq_len_k_start=cu_seq_len_k_start)
    return cu_seq_len_k_start.new_empty(0, dtype=torch.int32)


def _as_older(rest: tuple[Any, ...]) -> tuple[Any, ...]:
    return (None, *rest) if rest and not isinstance(rest[0], bool) else rest


def _codes(q: _Query) -> Tensor:
    if isinstance(q, (tuple, list)) and len(q) == 2:
        if q[1] is not None:
            raise for_blackwell("A query with scales of its own")
        q = q[0]
    check_tensors(q=q)
    return q


def _logits(
    operands: Operands, columns: int, dtype: torch.dtype, cleans: bool, by_key: bool
) -> Tensor:
    """Rows are 1,024 bytes or a multiple apart, as the engines' top-k kernels expect."""
    check_choice("logits_dtype", dtype, FLOATS)
    padded = operands.q.new_empty(
        (operands.rows, align(columns, 1024 // dtype.itemsize)), dtype=dtype
    )
    if cleans:
        padded.fill_(-math.inf)
    logits = padded[:, :columns]
    _native.indexer_score(*operands, logits, by_key, settings.batch_invariant, settings.num_sms)
    return logits
