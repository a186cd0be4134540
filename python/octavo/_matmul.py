"""Block-scaled FP8 matrix multiplication."""

import torch
from torch import Tensor

from octavo import _native
from octavo._arguments import claim, wrong_type
from octavo._quantize import QuantizedTensor, unpack


def matmul(
    a: QuantizedTensor,
    b: QuantizedTensor,
    bias: Tensor | None = None,
    *,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    batch_invariant: bool = False,
    max_sms: int | None = None,
) -> Tensor:
    """`a @ b.T + bias`, for `a` of shape `[..., K]` and `b` of shape `[N, K]`.

    Args:
        a, b: Their blocks must be equally wide.
        bias: `[N]`, in bf16, fp16 or fp32.
        out_dtype: bf16 (the default), fp16 or fp32.
        out: Receives the result and is returned. It may have any strides.
        batch_invariant: Make a row's bits independent of the other rows and of their number.
        max_sms: The most SMs that the matmul occupies.
    """
    operands = unpack("a", a) + unpack("b", b)
    options = (bias, batch_invariant, max_sms or 0) if batch_invariant or max_sms else (bias,)
    if out is None:
        result: Tensor = _native.matmul(*operands, out_dtype, *options)
        return result
    claim("out", out, out_dtype)
    _native.matmul_out(*operands, out, *options)
    return out


def linear(
    x: Tensor,
    weight: QuantizedTensor,
    bias: Tensor | None = None,
    *,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    batch_invariant: bool = False,
    max_sms: int | None = None,
) -> Tensor:
    """Quantises each row of `x` in blocks as wide as the weight's, then multiplies.

    The result has the type of `x` unless `out_dtype` or `out` says otherwise. The other arguments
    are those of `matmul`.
    """
    if not isinstance(x, Tensor):
        raise wrong_type("x", "a tensor", x)
    options = (bias, batch_invariant, max_sms or 0) if batch_invariant or max_sms else (bias,)
    if out is None:
        result: Tensor = _native.linear(x, *unpack("weight", weight), out_dtype, *options)
        return result
    claim("out", out, out_dtype)
    _native.linear_out(x, *unpack("weight", weight), out, *options)
    return out


def explain_matmul(
    a: QuantizedTensor,
    b: QuantizedTensor,
    *,
    batch_invariant: bool = False,
    max_sms: int | None = None,
) -> str:
    """Says which kernel `matmul` would run, and why if it is a slow one.

    The text is for people, and may change between releases.
    """
    options = (None, batch_invariant, max_sms or 0)
    lines: str = _native.list_plans(*unpack("a", a), *unpack("b", b), None, *options)
    return lines.partition("\n")[0]
