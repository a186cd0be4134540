"""Dense matrix multiplication: block-scaled FP8, and W4A8."""

import torch
from torch import Tensor

from octavo import _native
from octavo._arguments import claim, wrong_type
from octavo._int4.weight import Int4Weight, unpack_weight
from octavo._int8 import Int8Rows, unpack_rows
from octavo._quantize import QuantizedTensor, unpack


def matmul(
    a: QuantizedTensor | Int8Rows,
    b: QuantizedTensor | Int4Weight,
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
        a, b: FP8 tensors whose blocks are equally wide, or INT8 rows and a 4-bit weight.
        bias: `[N]`, in bf16, fp16 or fp32.
        out_dtype: bf16 (the default), fp16 or fp32.
        out: Receives the result and is returned. It may have any strides.
        batch_invariant: Make a row's bits independent of the other rows and of their number.
        max_sms: The most SMs that the matmul occupies.
        constant_weights: Promise that no unfinished work on the stream writes `b`, which can then
            be read while that work ends.
    """
    ops, operands = operands_of(a, b)
    rare = (batch_invariant, max_sms or 0, constant_weights)
    options = (bias, *rare) if any(rare) else (bias,)
    if out is None:
        result: Tensor = ops.matmul(*operands, out_dtype, *options)
        return result
    claim("out", out, out_dtype)
    ops.matmul_out(*operands, out, *options)
    return out


def linear(
    x: Tensor,
    weight: QuantizedTensor | Int4Weight,
    bias: Tensor | None = None,
    *,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    batch_invariant: bool = False,
    max_sms: int | None = None,
) -> Tensor:
    """Quantises each row of `x` to suit the weight, then multiplies.

    That means FP8 in blocks as wide as the weight's, or INT8 for a 4-bit weight.
    The result has the type of `x` unless `out_dtype` or `out` says otherwise. The other arguments
    are those of `matmul`. It needs no `constant_weights`: it reads them early when that is safe.
    """
    if not isinstance(x, Tensor):
        raise wrong_type("x", "a tensor", x)
    ops, operands = weight_of("weight", weight)
    options = (bias, batch_invariant, max_sms or 0) if batch_invariant or max_sms else (bias,)
    if out is None:
        result: Tensor = ops.linear(x, *operands, out_dtype, *options)
        return result
    claim("out", out, out_dtype)
    ops.linear_out(x, *operands, out, *options)
    return out


def explain_matmul(
    a: QuantizedTensor | Int8Rows,
    b: QuantizedTensor | Int4Weight,
    *,
    batch_invariant: bool = False,
    max_sms: int | None = None,
) -> str:
    """Says which kernel `matmul` would run, and why if it is a slow one.

    The text is for people, and may change between releases.
    """
    options = (None, batch_invariant, max_sms or 0)
    ops, operands = operands_of(a, b)
    lines: str = ops.list_plans(*operands, None, *options)
    return lines.partition("\n")[0]


def weight_of(name: str, weight: object) -> tuple[_native.LayerOps, tuple[object, ...]]:
    """The operators of the weight's format, and the weight as they take it."""
    if isinstance(weight, QuantizedTensor):
        return _native.fp8, (weight.codes, weight.scales, *weight.block)
    if isinstance(weight, Int4Weight):
        return _native.w4a8, unpack_weight(weight)
    raise wrong_type(
        name, "a QuantizedTensor, as octavo.quantize returns, or an Int4Weight", weight
    )


def operands_of(a: object, b: object) -> tuple[_native.LayerOps, tuple[object, ...]]:
    ops, weight = weight_of("b", b)
    return ops, (unpack("a", a) if ops is _native.fp8 else unpack_rows("a", a)) + weight
