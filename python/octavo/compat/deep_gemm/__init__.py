"""DeepGEMM's calls for inference on Hopper: `from octavo.compat import deep_gemm`.

Scales are fp32, with any strides, and are used as given. Hints for DeepGEMM's compiler and
scheduler are accepted and not needed. docs/deep-gemm.md lists the differences.
"""

import sys
from collections.abc import Callable
from typing import NoReturn

from octavo.compat.deep_gemm import utils
from octavo.compat.deep_gemm._absent import refusal
from octavo.compat.deep_gemm._logits import (
    fp8_fp4_mqa_logits,
    fp8_fp4_paged_mqa_logits,
    fp8_mqa_logits,
    fp8_paged_mqa_logits,
    get_mqa_logits_metadata,
    get_paged_mqa_logits_metadata,
)
from octavo.compat.deep_gemm._matmuls import (
    fp8_einsum,
    fp8_gemm_nn,
    fp8_gemm_nt,
    fp8_gemm_tn,
    fp8_gemm_tt,
    m_grouped_fp8_gemm_nt_contiguous,
    m_grouped_fp8_gemm_nt_masked,
)
from octavo.compat.deep_gemm._settings import (
    get_batch_invariant,
    get_num_sms,
    get_pdl,
    set_batch_invariant,
    set_num_sms,
    set_pdl,
)
from octavo.compat.deep_gemm._unquantized import (
    bf16_gemm_nn,
    bf16_gemm_nt,
    m_grouped_bf16_gemm_nt_contiguous,
    m_grouped_bf16_gemm_nt_masked,
    tf32_hc_prenorm_gemm,
)
from octavo.compat.deep_gemm.utils import (
    align,
    ceil_div,
    ceil_to_ue8m0,
    get_m_alignment_for_contiguous_layout,
    get_mk_alignment_for_contiguous_layout,
    get_mn_major_tma_aligned_tensor,
    get_theoretical_mk_alignment_for_contiguous_layout,
    get_tma_aligned_size,
    per_block_cast_to_fp8,
    per_token_cast_to_fp8,
    set_mk_alignment_for_contiguous_layout,
)
from octavo.compat.deep_gemm.utils.layout import transform_sf_into_required_layout

fp8_fp4_gemm_nn = fp8_gemm_nn
fp8_fp4_gemm_nt = fp8_gemm_nt
fp8_fp4_gemm_tn = fp8_gemm_tn
fp8_fp4_gemm_tt = fp8_gemm_tt
fp8_m_grouped_gemm_nt_masked = m_grouped_fp8_gemm_nt_masked
m_grouped_fp8_fp4_gemm_nt_contiguous = m_grouped_fp8_gemm_nt_contiguous
m_grouped_fp8_fp4_gemm_nt_masked = m_grouped_fp8_gemm_nt_masked
fp8_fp4_mqa_logits_legacy = fp8_mqa_logits
get_mqa_logits_metadata_legacy = get_mqa_logits_metadata
get_deterministic_algorithms = get_batch_invariant
use_deterministic_algorithms = set_batch_invariant

__all__ = [
    "align",
    "bf16_gemm_nn",
    "bf16_gemm_nt",
    "ceil_div",
    "ceil_to_ue8m0",
    "fp8_einsum",
    "fp8_fp4_gemm_nn",
    "fp8_fp4_gemm_nt",
    "fp8_fp4_gemm_tn",
    "fp8_fp4_gemm_tt",
    "fp8_fp4_mqa_logits",
    "fp8_fp4_mqa_logits_legacy",
    "fp8_fp4_paged_mqa_logits",
    "fp8_gemm_nn",
    "fp8_gemm_nt",
    "fp8_gemm_tn",
    "fp8_gemm_tt",
    "fp8_m_grouped_gemm_nt_masked",
    "fp8_mqa_logits",
    "fp8_paged_mqa_logits",
    "get_batch_invariant",
    "get_deterministic_algorithms",
    "get_m_alignment_for_contiguous_layout",
    "get_mk_alignment_for_contiguous_layout",
    "get_mn_major_tma_aligned_tensor",
    "get_mqa_logits_metadata",
    "get_mqa_logits_metadata_legacy",
    "get_num_sms",
    "get_paged_mqa_logits_metadata",
    "get_pdl",
    "get_theoretical_mk_alignment_for_contiguous_layout",
    "get_tma_aligned_size",
    "install",
    "m_grouped_bf16_gemm_nt_contiguous",
    "m_grouped_bf16_gemm_nt_masked",
    "m_grouped_fp8_fp4_gemm_nt_contiguous",
    "m_grouped_fp8_fp4_gemm_nt_masked",
    "m_grouped_fp8_gemm_nt_contiguous",
    "m_grouped_fp8_gemm_nt_masked",
    "per_block_cast_to_fp8",
    "per_token_cast_to_fp8",
    "set_batch_invariant",
    "set_mk_alignment_for_contiguous_layout",
    "set_num_sms",
    "set_pdl",
    "tf32_hc_prenorm_gemm",
    "transform_sf_into_required_layout",
    "use_deterministic_algorithms",
    "utils",
]


def install() -> None:
    """Makes `import deep_gemm` give this package, in this process."""
    this = sys.modules[__name__]
    if sys.modules.get("deep_gemm", this) is not this:
        raise RuntimeError("deep_gemm: expected to be installed before the original is imported")
    for module in (this, utils, utils.layout, utils.math):
        sys.modules[module.__name__.replace(__name__, "deep_gemm")] = module


def __getattr__(name: str) -> Callable[..., NoReturn]:
    return refusal(__name__, name)
