"""Grouped matrix multiplication, and the mixture-of-experts layer built on it."""

from collections.abc import Callable
from functools import partial, reduce

import torch
from torch import Tensor

from octavo import _native
from octavo._arguments import (
    FLOATS,
    INDICES,
    check_devices,
    check_tensor,
    check_tensors,
    claim,
    wrong_type,
)
from octavo._gather import gathered_groups, is_reordered
from octavo._operands import InputFormat, input_format_argument, weight_arguments
from octavo._quantize import QuantizedTensor, quantize
from octavo._weight import FourBitWeight, Weight

Activation = Callable[[Tensor], Tensor]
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
    if is_reordered(gate_up) or is_reordered(down):
        _check_layer(x, expert_ids, expert_weights, gate_up, down, limit, first_expert)
        return moe_in_steps(
            x, expert_ids, expert_weights.detach(), gate_up, down, partial(_silu_mul, limit=limit),
            first_expert, input_format, batch_invariant=batch_invariant, max_sms=max_sms,
        )  # fmt: skip
    options = (limit, first_expert, batch_invariant, max_sms or 0)
    result: Tensor = _native.moe(x, expert_ids, expert_weights, *experts, *options)
    return result


def moe_in_steps(
    x: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    gate_up: Weight | QuantizedTensor,
    down: Weight | QuantizedTensor,
    activation: Activation,
    first_expert: int,
    input_format: InputFormat | None,
    *,
    batch_invariant: bool = False,
    max_sms: int | None = None,
    biases: tuple[Tensor | None, Tensor | None] = (None, None),
) -> Tensor:
    """`moe` with PyTorch around its two products, for what the fused steps cannot do."""
    experts, tokens = down.shape[0], x.reshape(-1, x.shape[-1])
    ids, order = (expert_ids.flatten().long() - first_expert).sort(stable=True)
    offsets = torch.searchsorted(ids, torch.arange(experts + 1, device=x.device))

    def multiply(rows: Tensor, weight: Weight | QuantizedTensor, bias: Tensor | None) -> Tensor:
        # FP8 is the only 8-bit type that grouped kernels take for their inputs.
        is_fp8 = not isinstance(weight, Weight) or weight.format == "fp8"
        quantizes = is_fp8 and input_format in ("fp8", None)
        product = grouped_matmul(
            quantize(rows, weight.block[1]) if quantizes else rows, weight, offsets=offsets,
            out_dtype=x.dtype, batch_invariant=batch_invariant, max_sms=max_sms,
        )  # fmt: skip
        return product if bias is None else product.add_(bias[ids.clamp(0, experts - 1)])

    hidden = activation(multiply(tokens[order // expert_ids.shape[-1]], gate_up, biases[0]))
    products = multiply(hidden, down, biases[1])
    # Other experts' rows were never written.
    local = (ids >= 0) & (ids < experts)
    weighted = (products * expert_weights.flatten()[order, None].float()).where(local[:, None], 0)
    choices = weighted[order.argsort()].view(*expert_ids.shape, x.shape[-1])
    if batch_invariant and choices.shape[-2] > 0:  # `sum` chooses its order by the shape.
        return reduce(torch.add, choices.unbind(-2)).to(x.dtype)
    return choices.sum(-2).to(x.dtype)


def grouped_arguments(a: object, b: object, groups: _Groups = ()) -> tuple[object, ...]:
    if not isinstance(a, (Tensor, QuantizedTensor)):
        raise wrong_type("a", "a QuantizedTensor, as octavo.quantize returns, or a tensor", a)
    if isinstance(b, FourBitWeight):
        a = gathered_groups(a, b, groups)
    if isinstance(a, Tensor):
        return a, None, 1, 1, *weight_arguments("b", b)
    return a.codes, a.scales, *a.block, *weight_arguments("b", b)


def expert_arguments(gate_up: object, down: object, input_format: str | None) -> tuple[object, ...]:
    weights = weight_arguments("gate_up", gate_up) + weight_arguments("down", down)
    return *weights, input_format_argument(input_format, gate_up)


def _silu_mul(gate_up: Tensor, limit: float | None) -> Tensor:
    gate, up = gate_up.float().chunk(2, -1)
    if limit is not None:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    # On a CPU, the last bit of PyTorch's own SiLU depends on a value's place in the tensor.
    return (gate / (1 + torch.exp(-gate)) * up).to(gate_up.dtype)


def _check_layer(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    gate_up: Weight | QuantizedTensor,
    down: Weight | QuantizedTensor,
    limit: float | None,
    first_expert: int,
) -> None:
    """What the operator would check."""
    if len(down.shape) != 3:
        raise ValueError(f"down: expected 3 axes, got shape {list(down.shape)}")
    experts, hidden, width = down.shape
    if gate_up.shape != (shape := (experts, 2 * width, hidden)):
        raise ValueError(f"gate_up: expected shape {list(shape)}, got {list(gate_up.shape)}")
    check_tensor("x", x, [*x.shape[:-1], hidden], FLOATS)
    check_tensor("expert_ids", ids, [*x.shape[:-1], *(ids.shape[-1:] or [1])], INDICES)
    check_tensor("expert_weights", weights, list(ids.shape), FLOATS)
    check_devices(x=x, expert_ids=ids, expert_weights=weights, gate_up=gate_up, down=down)
    if limit is not None and not limit > 0:
        raise ValueError(f"limit: expected a positive value, got {limit}")
    if first_expert < 0:
        raise ValueError(f"first_expert: expected 0 or more, got {first_expert}")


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
