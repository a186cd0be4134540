"""The matmuls that have no 8-bit operand. PyTorch runs them, as Octavo has no such kernels."""

import torch
from torch import Tensor

from octavo._arguments import FLOATS, check_tensor, check_tensors
from octavo.compat.deep_gemm._contiguous import Layout
from octavo.compat.deep_gemm._settings import settings


@torch.no_grad()
def bf16_gemm_nt(
    a: Tensor, b: Tensor, d: Tensor, c: Tensor | None = None, compiled_dims: str = "nk"
) -> None:
    """`d = a @ b.T + c`. `c` may be `d`."""
    _check(a, b, d, axes=(2, 2))
    if c is None and d.dtype == a.dtype:
        torch.mm(a, b.mT, out=d)
        return
    # Only on a GPU can PyTorch keep the fp32 sums of bf16 products.
    sums = torch.mm(a, b.mT, out_dtype=torch.float32) if a.is_cuda else a.float() @ b.mT.float()
    d.copy_(sums if c is None else sums + c)


def bf16_gemm_nn(
    a: Tensor, b: Tensor, d: Tensor, c: Tensor | None = None, compiled_dims: str = "nk"
) -> None:
    check_tensors(b=b)
    bf16_gemm_nt(a, b.mT, d, c)


@torch.no_grad()
def m_grouped_bf16_gemm_nt_contiguous(
    a: Tensor,
    b: Tensor,
    d: Tensor,
    grouped_layout: Tensor,
    compiled_dims: str = "nk",
    use_psum_layout: bool = False,
    ensure_zero_padding: bool = True,
    expected_m_for_psum_layout: int | None = None,
) -> None:
    """The layouts are those of the FP8 call. Every row of no expert gives zeros."""
    _check(a, b, d, axes=(2, 3))
    rows, experts = a.shape[0], b.shape[0]
    first_rows, _ = Layout(grouped_layout, use_psum_layout, experts, d).prepare()
    layout = grouped_layout.long()
    if use_psum_layout:
        row = torch.arange(rows, device=a.device)
        ids = torch.searchsorted(layout, row, right=True)
        ids = ids.where(row >= torch.nn.functional.pad(first_rows, (0, 1))[ids], experts)
    else:
        ids = layout.where(layout >= 0, experts)
    ids, order = ids.sort()
    ends = torch.searchsorted(ids, torch.arange(experts, device=a.device), right=True)
    products = torch.nn.functional.grouped_mm(a[order], b.mT, offs=ends.int())
    d[order] = products.masked_fill_(ids[:, None] >= experts, 0).to(d.dtype)


@torch.no_grad()
def m_grouped_bf16_gemm_nt_masked(
    a: Tensor, b: Tensor, d: Tensor, masked_m: Tensor, expected_m: int, compiled_dims: str = "nk"
) -> None:
    """Every row is multiplied, also those beyond `masked_m`."""
    _check(a, b, d, axes=(3, 3))
    torch.bmm(a, b.mT, out=d)


@torch.no_grad()
def tf32_hc_prenorm_gemm(
    a: Tensor, b: Tensor, d: Tensor, sqr_sum: Tensor, num_splits: int | None = None
) -> None:
    """`a @ b.T` in fp32, and each row's sum of squares. The first of any splits has all of both."""
    check_tensors(d=d, sqr_sum=sqr_sum)
    splits = [] if num_splits is None else [num_splits]
    _check(a, b, d[0] if splits else d, axes=(2, 2))
    check_tensor("sqr_sum", sqr_sum, [*splits, a.shape[0]], (torch.float32,))
    if splits:
        d, sqr_sum = d.zero_()[0], sqr_sum.zero_()[0]
    values = a.float()
    torch.mm(values, b.mT, out=d)
    torch.linalg.vecdot(values, values, out=sqr_sum)


def _check(a: Tensor, b: Tensor, d: Tensor, axes: tuple[int, int]) -> None:
    if settings.batch_invariant:
        raise NotImplementedError(
            "PyTorch runs this call, and cannot make it batch invariant. "
            "In SGLang, set SGLANG_BATCH_INVARIANT_OPS_ENABLE_MM_DEEPGEMM=0"
        )
    check_tensors(a=a, b=b, d=d)
    if (a.dim(), b.dim()) != axes or a.shape[-1] != b.shape[-1]:
        raise ValueError(
            f"a, b: expected {axes[0]} and {axes[1]} axes that end in K, "
            f"got shapes {list(a.shape)} and {list(b.shape)}"
        )
    check_tensor("d", d, [*a.shape[:-1], b.shape[-2]], FLOATS)
