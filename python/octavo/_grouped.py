"""Grouped FP8 matrix multiplication, and the mixture-of-experts layer built on it."""

import torch
from torch import Tensor

from octavo import _native
from octavo._arguments import check_tensors, claim
from octavo._quantize import QuantizedTensor, unpack

_Groups = tuple[Tensor | None, ...]


def grouped_matmul(
    a: QuantizedTensor,
    b: QuantizedTensor,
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
        counts, starts: Expert `e` has `counts[e]` rows of `a[M, K]`, from `starts[e]` on.
        counts: Alone, expert `e` has the first `counts[e]` rows of `a[e]` in `[E, capacity, K]`.
        offsets: The `E + 1` rows at which the experts begin and end. A leading 0 may be left out.
        row_ids: An expert for each row, or -1. Each run of one expert starts on a multiple of 128.

    The other arguments are those of `matmul`.
    """
    operands = unpack("a", a) + unpack("b", b)
    rest = (*_groups(counts, starts, offsets, row_ids), batch_invariant, max_sms or 0)
    if out is None:
        result: Tensor = _native.grouped_matmul(*operands, out_dtype, *rest)
        return result
    claim("out", out, out_dtype)
    _native.grouped_matmul_out(*operands, out, *rest)
    return out


def explain_grouped_matmul(
    a: QuantizedTensor,
    b: QuantizedTensor,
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
    rest = (*_groups(counts, starts, offsets, row_ids), batch_invariant, max_sms or 0)
    text: str = _native.explain_grouped_matmul(*unpack("a", a), *unpack("b", b), None, *rest)
    return text


def moe(
    x: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    gate_up: QuantizedTensor,
    down: QuantizedTensor,
    *,
    limit: float | None = None,
    first_expert: int = 0,
    batch_invariant: bool = False,
    max_sms: int | None = None,
) -> Tensor:
    """A mixture-of-experts layer. The result has the shape and type of `x`.

    Args:
        x: `[..., H]`, in bf16, fp16 or fp32.
        expert_ids: `[..., choices]`, in int32 or int64. An id of no local expert adds nothing.
        expert_weights: What each choice's result is multiplied by.
        gate_up: `[E, 2 * I, H]`, each expert's gate and then its up projection.
        down: `[E, H, I]`.
        limit: As in `silu_mul_quantize`.
        first_expert: The id of the first local expert.

    The other arguments are those of `matmul`.
    """
    check_tensors(x=x, expert_ids=expert_ids, expert_weights=expert_weights)
    experts = unpack("gate_up", gate_up) + unpack("down", down)
    options = (limit, first_expert, batch_invariant, max_sms or 0)
    result: Tensor = _native.moe(x, expert_ids, expert_weights, *experts, *options)
    return result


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
