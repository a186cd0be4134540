"""QServe's per-group W4A8 matmul."""

import torch
from torch import Tensor

from octavo._arguments import FLOATS, check_choice, check_tensor, check_tensors
from octavo._int4.layout import GROUP, PACK
from octavo._int4.weight import Int4Weight
from octavo._int8 import Int8Rows
from octavo._matmul import matmul


def qserve_w4a8_per_group_gemm(
    in_feats: Tensor,
    kernel: Tensor,
    zeros: Tensor,
    scales_i8: Tensor,
    wscales: Tensor,
    ascales: Tensor,
    out_feats: Tensor | None = None,
) -> Tensor:
    """Returns the fp16 product, or `out_feats` filled with it. It takes the weights as valid."""
    check_tensors(
        in_feats=in_feats,
        kernel=kernel,
        zeros=zeros,
        scales_i8=scales_i8,
        wscales=wscales,
        ascales=ascales,
    )
    check_choice("in_feats", in_feats.dtype, (torch.int8,))
    if in_feats.dim() == 0 or in_feats.shape[-1] % GROUP:
        raise ValueError(
            f"in_feats: expected a multiple of {GROUP} columns, got shape {list(in_feats.shape)}"
        )
    if kernel.dim() != 2 or kernel.shape[0] % PACK:
        raise ValueError(
            f"kernel: expected a multiple of {PACK} rows, got shape {list(kernel.shape)}"
        )
    n, k = kernel.shape[0], in_feats.shape[-1]
    check_tensor("kernel", kernel, [n, k // 2], (torch.int8,))
    check_tensor("zeros", zeros, [k // GROUP, n], (torch.int8,))
    check_tensor("scales_i8", scales_i8, [k // GROUP, n], (torch.int8,))
    if wscales.dim() == 2:  # SGLang keeps them as a column.
        wscales = wscales.squeeze(1)
    check_tensor("wscales", wscales, [n], FLOATS)
    check_choice("ascales", ascales.dtype, FLOATS)
    if ascales.numel() != in_feats.shape[:-1].numel():
        raise ValueError(f"ascales: expected one for each row, got shape {list(ascales.shape)}")
    if out_feats is not None:
        check_tensors(out_feats=out_feats)
        check_tensor("out_feats", out_feats, [*in_feats.shape[:-1], n], FLOATS)
    a = Int8Rows(in_feats, ascales.reshape(in_feats.shape[:-1]))
    weight = Int4Weight(kernel, wscales, group_scales=scales_i8, group_zeros=zeros, check=False)
    dtype = torch.float16 if out_feats is None else None
    return matmul(a, weight, out_dtype=dtype, out=out_feats)
