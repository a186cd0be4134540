"""The FP8 matmuls. Each operand is a pair of codes and scales.

A weight has a scale for each 128 x 128 block or for each 128 values of a row, unless a recipe gives
other blocks: `recipe` as both heights and then the width, or `recipe_a` and `recipe_b` as a pair.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from octavo._arguments import FLOATS, check_tensor, check_tensors, tensor_pair
from octavo._grouped import grouped_matmul
from octavo._matmul import matmul, matmul_add
from octavo._quantize import QuantizedTensor
from octavo.compat.deep_gemm._absent import for_blackwell
from octavo.compat.deep_gemm._contiguous import Layout
from octavo.compat.deep_gemm._settings import BLOCK, settings

_Operand = tuple[Tensor, Tensor]
_Recipe = Sequence[int] | None


def fp8_gemm_nt(
    a: _Operand,
    b: _Operand,
    d: Tensor,
    c: Tensor | None = None,
    recipe: _Recipe = None,
    recipe_a: _Recipe = None,
    recipe_b: _Recipe = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
) -> None:
    """`d = a @ b.T + c`. `c` may be `d`."""
    operands = _operands(a, b, recipe, recipe_a, recipe_b)
    if c is None:
        matmul(*operands, out=d, **_options())
        return
    check_tensors(c=c, d=d)
    matmul_add(*operands, c, out=d, **_options())


def fp8_gemm_nn(a: _Operand, b: _Operand, *rest: Any, **options: Any) -> None:
    fp8_gemm_nt(a, _transposed("b", b), *rest, **options)


def fp8_gemm_tn(a: _Operand, b: _Operand, *rest: Any, **options: Any) -> None:
    fp8_gemm_nn(_transposed("a", a), b, *rest, **options)


def fp8_gemm_tt(a: _Operand, b: _Operand, *rest: Any, **options: Any) -> None:
    fp8_gemm_nt(_transposed("a", a), b, *rest, **options)


def m_grouped_fp8_gemm_nt_contiguous(
    a: _Operand,
    b: _Operand,
    d: Tensor,
    m_indices: Tensor | None = None,
    recipe: _Recipe = None,
    recipe_a: _Recipe = None,
    recipe_b: _Recipe = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
    use_psum_layout: bool = False,
    ensure_zero_padding: bool = True,
    expected_m_for_psum_layout: int | None = None,
    *,
    grouped_layout: Tensor | None = None,
) -> None:
    """Row `m` belongs to expert `grouped_layout[m]`, or is padding if that is -1, and gives zeros.

    With `use_psum_layout`, expert `e` ends at row `grouped_layout[e]`, and the next starts at the
    following multiple of the alignment. `m_indices` is the layout's older name.
    """
    indices = grouped_layout if m_indices is None else m_indices
    if indices is None or (m_indices is not None and grouped_layout is not None):
        raise TypeError("grouped_layout: expected it once, by that name or as m_indices")
    tokens, experts = _operands(a, b, recipe, recipe_a, recipe_b)
    if tokens.codes.dim() != 2 or experts.codes.dim() != 3:
        shapes = f"{list(tokens.shape)} and {list(experts.shape)}"
        raise ValueError(f"a, b: expected shapes [M, K] and [E, N, K], got {shapes}")
    check_tensors(d=d)
    check_tensor("d", d, [tokens.shape[0], experts.shape[1]], FLOATS)
    layout = Layout(indices, use_psum_layout, experts.shape[0], d)
    grouped_matmul(tokens, experts, out=d, **layout.groups(), **_options())
    if ensure_zero_padding or not use_psum_layout:
        layout.prepare(clears=True)  # Only now, so that a refused call writes nothing.


def m_grouped_fp8_gemm_nt_masked(
    a: _Operand,
    b: _Operand,
    d: Tensor,
    masked_m: Tensor,
    expected_m: int,
    recipe: _Recipe = None,
    recipe_a: _Recipe = None,
    recipe_b: _Recipe = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
    *,
    max_block_n: int = 256,
    enable_overlap: bool = False,
    signal: Tensor | None = None,
) -> None:
    """Expert `e` has the first `masked_m[e]` rows of `a[e]`."""
    if enable_overlap:
        raise NotImplementedError("enable_overlap: expected False, as Octavo signals no tiles")
    operands = _operands(a, b, recipe, recipe_a, recipe_b)
    grouped_matmul(*operands, counts=masked_m, out=d, **_options())


def fp8_einsum(
    expr: str,
    a: _Operand,
    b: _Operand,
    d: Tensor,
    c: Tensor | None = None,
    recipe: _Recipe = (1, BLOCK, BLOCK),
    *,
    use_128x4_sfd_layout: bool = False,
) -> None:
    """A matmul for each head, which is all that DeepGEMM offers on Hopper."""
    if expr != "bhr,hdr->bhd":
        raise for_blackwell(f"Any expr but 'bhr,hdr->bhd', such as {expr!r},")
    if use_128x4_sfd_layout or isinstance(d, (tuple, list)):
        raise for_blackwell("A result in FP8")
    tokens = [each.transpose(0, 1) for each in tensor_pair("a", a)]
    weights = tensor_pair("b", b)
    check_tensors(d=d)
    heads = {each.shape[:-2] for each in (*tokens, *weights, d.transpose(0, 1))}
    if d.dim() != 3 or len(heads) > 1:
        shapes = [list(each.shape) for each in (*a, *b, d)]
        raise ValueError(f"a, b, d: expected 3 axes and the same heads, got shapes {shapes}")
    for head in range(d.shape[1]):
        own_a, own_b = ((codes[head], scales[head]) for codes, scales in (tokens, weights))
        fp8_gemm_nt(own_a, own_b, d[:, head], None if c is None else c[:, head], recipe)


def _options() -> dict[str, Any]:
    return {"batch_invariant": settings.batch_invariant, "max_sms": settings.num_sms}


def _transposed(name: str, operand: _Operand) -> _Operand:
    codes, scales = tensor_pair(name, operand)
    return codes.mT, scales.mT


def _operands(
    a: _Operand, b: _Operand, recipe: _Recipe, recipe_a: _Recipe, recipe_b: _Recipe
) -> tuple[QuantizedTensor, QuantizedTensor]:
    for name, operand in (("a", a), ("b", b)):
        codes, scales = tensor_pair(name, operand)
        if codes.dtype in (torch.int8, torch.float4_e2m1fn_x2):
            raise for_blackwell(f"FP4 in {name}")
        if scales.dtype == torch.int32:
            raise for_blackwell(f"Packed UE8M0 in {name}'s scales")
    if recipe is not None and len(recipe) != 3:
        raise ValueError(f"recipe: expected 3 sizes, got {recipe!r}")
    by_row = b[0].shape[:-1] == b[1].shape[:-1]
    a_rows, b_rows, cols = recipe or (1, 1 if by_row else BLOCK, BLOCK)
    a_block, b_block = recipe_a or (a_rows, cols), recipe_b or (b_rows, cols)
    return QuantizedTensor(*a, a_block), QuantizedTensor(*b, b_block)
