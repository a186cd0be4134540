"""Grouped matrix multiplication, and the mixture-of-experts layer built on it."""

import torch
from torch import Tensor

from octavo import _native
from octavo._arguments import check_tensors, claim, wrong_type
from octavo._operands import InputFormat, input_format_argument, weight_arguments
from octavo._quantize import QuantizedTensor
from octavo._weight import Weight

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
    operands = grouped_arguments(a, b)
    rest = (*_groups(counts, starts, offsets, row_ids), batch_invariant, max_sms or 0)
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
    rest = (*_groups(counts, starts, offsets, row_ids), batch_invariant, max_sms or 0)
    text: str = _native.explain_grouped_matmul(*grouped_arguments(a, b), None, *rest)
    return text


def moe(
    x: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    gate_up: Weight | QuantizedTensor,
    down: Weight | QuantizedTensor,
    *,
    limit: float | None = None,
    first_expert: int = 0,
    batch_invariant: bool = False,
    max_sms: int | None = None,
    input_format: InputFormat | None = None,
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
        input_format: As in `linear`, for both products. Left out, it follows the class of
            `gate_up`. INT8 experts always multiply unquantised inputs.

    The other arguments are those of `matmul`.
    """
    check_tensors(x=x, expert_ids=expert_ids, expert_weights=expert_weights)
    experts = expert_arguments(gate_up, down, input_format)
    options = (limit, first_expert, batch_invariant, max_sms or 0)
    result: Tensor = _native.moe(x, expert_ids, expert_weights, *experts, *options)
    return result


def grouped_arguments(a: object, b: object) -> tuple[object, ...]:
    if isinstance(a, Tensor):
        return a, None, 1, 1, *weight_arguments("b", b)
    if not isinstance(a, QuantizedTensor):
        raise wrong_type("a", "a QuantizedTensor, as octavo.quantize returns, or a tensor", a)
    return a.codes, a.scales, *a.block, *weight_arguments("b", b)


def expert_arguments(gate_up: object, down: object, input_format: str | None) -> tuple[object, ...]:
    weights = weight_arguments("gate_up", gate_up) + weight_arguments("down", down)
    return *weights, input_format_argument(input_format, gate_up)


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
