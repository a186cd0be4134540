"""Dense matrix multiplication, for weights in any format."""

import torch
from torch import Tensor

from octavo import _native
from octavo._arguments import claim
from octavo._int8 import Int8Rows
from octavo._operands import AnyWeight, InputFormat, linear_arguments, matmul_arguments
from octavo._plans import chosen_plan
from octavo._quantize import QuantizedTensor


def matmul(
    a: QuantizedTensor | Int8Rows,
    b: AnyWeight,
    bias: Tensor | None = None,
    *,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    batch_invariant: bool = False,
    max_sms: int | None = None,
    constant_weights: bool = False,
) -> Tensor:
    """`a @ b.T + bias`, for `a` of shape `[..., K]` and `b` of shape `[N, K]`.

    Args:
        a, b: FP8 tensors whose blocks are equally wide, or INT8 rows and an integer weight.
        bias: `[N]`, in bf16, fp16 or fp32.
        out_dtype: bf16 (the default), fp16 or fp32.
        out: Receives the result and is returned. It may have any strides.
        batch_invariant: Make a row's bits independent of the other rows and of their number.
        max_sms: The most SMs that the matmul occupies.
        constant_weights: Promise that no unfinished work on the stream writes `b`, which can then
            be read while that work ends.
    """
    operands = matmul_arguments(a, b)
    rare = (batch_invariant, max_sms or 0, constant_weights)
    options = (bias, *rare) if any(rare) else (bias,)
    if out is None:
        result: Tensor = _native.matmul(*operands, out_dtype, *options)
        return result
    claim("out", out, out_dtype)
    _native.matmul_out(*operands, out, *options)
    return out


def matmul_add(
    a: QuantizedTensor, b: AnyWeight, c: Tensor, *, out: Tensor, batch_invariant: bool, max_sms: int
) -> None:
    """`out = a @ b.T + c`, rounded once, for `compat.deep_gemm`. `c` may be `out`."""
    claim("out", out)
    _native.matmul_out(*matmul_arguments(a, b), out, None, batch_invariant, max_sms, False, c)


def linear(
    x: Tensor,
    weight: AnyWeight,
    bias: Tensor | None = None,
    *,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    batch_invariant: bool = False,
    max_sms: int | None = None,
    input_format: InputFormat | None = None,
) -> Tensor:
    """`x @ weight.T + bias`, for unquantised `x` of shape `[..., K]`.

    The result has the type of `x` unless `out_dtype` or `out` says otherwise. The other arguments
    are those of `matmul`. It needs no `constant_weights`: it reads them early when that is safe.

    Args:
        input_format: `"none"` multiplies `x` as it is. `"fp8"` and `"int8"` permit quantising its
            rows first, where a kernel exists and is the faster. Left out, a `Weight` permits its
            own type, a `QuantizedTensor` always takes FP8, and an `Int4Weight` always INT8.
    """
    operands = linear_arguments(x, weight, input_format)
    options = (bias, batch_invariant, max_sms or 0) if batch_invariant or max_sms else (bias,)
    if out is None:
        result: Tensor = _native.linear(*operands, out_dtype, *options)
        return result
    claim("out", out, out_dtype)
    _native.linear_out(*operands, out, *options)
    return out


def explain_matmul(
    a: QuantizedTensor | Int8Rows | Tensor,
    b: AnyWeight,
    *,
    batch_invariant: bool = False,
    max_sms: int | None = None,
    input_format: InputFormat | None = None,
) -> str:
    """Says which kernel `matmul` would run, and why if it is a slow one.

    For a plain tensor `a` it explains `linear`, and `inputs=` names the type that is multiplied.
    The text is for people, and may change between releases.
    """
    return chosen_plan(a, b, batch_invariant, max_sms or 0, input_format).description
