"""Has SGLang's indexer resolve to Octavo's kernels, in place of DeepGEMM's."""

from sglang.srt.layers.attention.dsa.utils import (
    resolve_fp8_mqa_logits_fn,
    resolve_fp8_paged_mqa_logits_fn,
    resolve_num_sms,
    resolve_paged_mqa_logits_metadata_fn,
)
from sglang.srt.runtime_context import get_exec

from octavo._engines.sglang import SGLANG
from octavo.compat import deep_gemm


def take() -> None:
    if get_exec().deterministic.enable_deterministic_inference:
        deep_gemm.set_batch_invariant(True)
    SGLANG.replace(resolve_fp8_mqa_logits_fn, lambda: deep_gemm.fp8_mqa_logits)
    SGLANG.replace(resolve_fp8_paged_mqa_logits_fn, lambda: deep_gemm.fp8_paged_mqa_logits)
    SGLANG.replace(
        resolve_paged_mqa_logits_metadata_fn, lambda: deep_gemm.get_paged_mqa_logits_metadata
    )
    SGLANG.replace(resolve_num_sms, deep_gemm.get_num_sms)
