"""DeepGEMM's calls: `from octavo.compat import deep_gemm`.

Scales are fp32, with any strides, and are used as given. A weight has one for each 128 x 128 block,
or for each 128 values of a row. Hints for DeepGEMM's compiler are accepted and not needed.
"""

import torch
from torch import Tensor

from octavo._arguments import FLOATS, check_tensor, check_tensors
from octavo._grouped import grouped_matmul
from octavo._matmul import matmul
from octavo._quantize import QuantizedTensor
from octavo._scales import column_major

__all__ = [
    "fp8_gemm_nt",
    "fp8_m_grouped_gemm_nt_masked",
    "get_mk_alignment_for_contiguous_layout",
    "get_mn_major_tma_aligned_tensor",
    "get_num_sms",
    "m_grouped_fp8_gemm_nt_contiguous",
    "m_grouped_fp8_gemm_nt_masked",
    "set_num_sms",
]

_Operand = tuple[Tensor, Tensor]
_Recipe = tuple[int, int, int] | None
_BLOCK = 128
_num_sms = 0


def fp8_gemm_nt(
    a: _Operand,
    b: _Operand,
    d: Tensor,
    c: Tensor | None = None,
    *,
    recipe: _Recipe = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
) -> None:
    """`d = a @ b.T + c`. `c` may be `d`."""
    operands = _operands(a, b, recipe)
    if c is None:
        matmul(*operands, out=d, max_sms=_num_sms)
        return
    check_tensors(c=c, d=d)
    for name, tensor in (("c", c), ("d", d)):
        check_tensor(name, tensor, [*a[0].shape[:-1], b[0].shape[0]], FLOATS)
    torch.add(matmul(*operands, out_dtype=torch.float32, max_sms=_num_sms), c, out=d)


def m_grouped_fp8_gemm_nt_contiguous(
    a: _Operand,
    b: _Operand,
    d: Tensor,
    m_indices: Tensor,
    *,
    recipe: _Recipe = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
) -> None:
    """Row `m` belongs to expert `m_indices[m]`, or to none if that is -1."""
    grouped_matmul(*_operands(a, b, recipe), row_ids=m_indices, out=d, max_sms=_num_sms)


def m_grouped_fp8_gemm_nt_masked(
    a: _Operand,
    b: _Operand,
    d: Tensor,
    masked_m: Tensor,
    expected_m: int,
    *,
    recipe: _Recipe = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
) -> None:
    """Expert `e` has the first `masked_m[e]` rows of `a[e]`."""
    grouped_matmul(*_operands(a, b, recipe), counts=masked_m, out=d, max_sms=_num_sms)


fp8_m_grouped_gemm_nt_masked = m_grouped_fp8_gemm_nt_masked


def get_mn_major_tma_aligned_tensor(sf: Tensor) -> Tensor:
    """The scales with each column's together, padded to 16 bytes. Octavo does not need that."""
    check_tensors(sf=sf)
    if sf.dim() < 2:
        raise ValueError(f"sf: expected 2 or more axes, got shape {list(sf.shape)}")
    rows = sf.shape[-2]
    return sf if sf.stride()[-2:] == (1, rows + -rows % 4) else column_major(sf, padding=4)


def get_mk_alignment_for_contiguous_layout() -> int:
    return _BLOCK


def set_num_sms(num_sms: int) -> None:
    """Caps the SMs of this module's calls, in every thread. 0 lifts the cap."""
    global _num_sms
    if num_sms < 0:
        raise ValueError(f"num_sms: expected a positive count, or 0 for all, got {num_sms}")
    _num_sms = num_sms


def get_num_sms() -> int:
    """The cap, or else the current GPU's count. 0 with neither."""
    if _num_sms or not torch.cuda.is_available():
        return _num_sms
    return int(torch.cuda.get_device_properties().multi_processor_count)


def _operands(a: _Operand, b: _Operand, recipe: _Recipe) -> tuple[QuantizedTensor, QuantizedTensor]:
    for name, pair in (("a", a), ("b", b)):
        if not isinstance(pair, (tuple, list)) or [isinstance(each, Tensor) for each in pair] != [
            True,
            True,
        ]:
            raise TypeError(
                f"{name}: expected a pair of codes and scales, got {type(pair).__name__}"
            )
    by_row = b[0].shape[:-1] == b[1].shape[:-1]
    a_rows, b_rows, cols = recipe or (1, 1 if by_row else _BLOCK, _BLOCK)
    return QuantizedTensor(*a, (a_rows, cols)), QuantizedTensor(*b, (b_rows, cols))
