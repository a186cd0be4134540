"""Grouped matrix multiplication."""

import torch
from torch import Tensor

from octavo import _native
from octavo._arguments import check_tensors, claim, wrong_type
from octavo._gather import gathered_groups
from octavo._operands import weight_arguments
from octavo._quantize import QuantizedTensor
from octavo._weight import FourBitWeight, Weight

_Groups = tuple[Tensor | None, ...]


def grouped_matmul(
    a: QuantizedTensor | Tensor,
    b: Weight | QuantizedTensor,
    *,
    counts: Tensor | None = None,
    starts: Tensor | None = None,
    offsets: Tensor | None = None,
    row_ids: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    batch_invariant: bool = False,
    max_sms: int | None = None,
) -> Tensor:
    """Multiplies each expert's rows of `a` by its matrix in `b`, of shape `[E, N, K]`.

    One of four layouts says which rows are whose, in int32 or int64 tensors on the device. Rows of
    no expert may hold anything, and their results are not written.

    Args:
        a: FP8 rows for FP8 experts, or a plain tensor for any. That is multiplied as it is, and the
            result has its type unless `out_dtype` or `out` says otherwise.
        counts, starts: Expert `e` has `counts[e]` rows of `a[M, K]`, from `starts[e]` on.
        counts: Alone, expert `e` has the first `counts[e]` rows of `a[e]` in `[E, capacity, K]`.
        offsets: The `E + 1` rows at which the experts begin and end. A leading 0 may be left out.
        row_ids: An expert for each row, or -1. Each run of one expert starts on a multiple of 128.

    The other arguments are those of `matmul`.
    """
    groups = _groups(counts, starts, offsets, row_ids)
    operands, rest = grouped_arguments(a, b, groups), (*groups, batch_invariant, max_sms or 0)
    if out is None:
        result: Tensor = _native.grouped_matmul(*operands, out_dtype, *rest)
        return result
    claim("out", out, out_dtype)
    _native.grouped_matmul_out(*operands, out, *rest)
    return out


def explain_grouped_matmul(
    a: QuantizedTensor | Tensor,
    b: Weight | QuantizedTensor,
    *,
    counts: Tensor | None = None,
    starts: Tensor | None = None,
    offsets: Tensor | None = None,
    row_ids: Tensor | None = None,
    batch_invariant: bool = False,
    max_sms: int | None = None,
) -> str:
    """Says which kernel `grouped_matmul` would run, and why if it is a slow one.

    The text is for people, and may change between releases.
    """
    groups = _groups(counts, starts, offsets, row_ids)
    operands, rest = grouped_arguments(a, b, groups), (*groups, batch_invariant, max_sms or 0)
    text: str = _native.explain_grouped_matmul(*operands, None, *rest)
    return text


def grouped_arguments(a: object, b: object, groups: _Groups = ()) -> tuple[object, ...]:
    if not isinstance(a, (Tensor, QuantizedTensor)):
        raise wrong_type("a", "a QuantizedTensor, as octavo.quantize returns, or a tensor", a)
    if isinstance(b, FourBitWeight):
        a = gathered_groups(a, b, groups)
    if isinstance(a, Tensor):
        return a, None, 1, 1, *weight_arguments("b", b)
    return a.codes, a.scales, *a.block, *weight_arguments("b", b)


def _groups(
    counts: Tensor | None, starts: Tensor | None, offsets: Tensor | None, row_ids: Tensor | None
) -> _Groups:
    named = {"counts": counts, "starts": starts, "offsets": offsets, "row_ids": row_ids}
    given = {name: value for name, value in named.items() if value is not None}
    if list(given) not in (["counts"], ["counts", "starts"], ["offsets"], ["row_ids"]):
        raise ValueError(
            "groups: expected counts, counts and starts, offsets or row_ids, "
            f"got {' and '.join(given) or 'none of them'}"
        )
    check_tensors(**given)
    return counts, starts, offsets, row_ids
