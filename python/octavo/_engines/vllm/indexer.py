"""Puts Octavo behind vLLM's wrappers of DeepGEMM's indexer."""

import importlib
from typing import Any

from vllm import envs
from vllm.utils.deep_gemm import (
    fp8_fp4_mqa_logits,
    fp8_fp4_paged_mqa_logits,
    get_paged_mqa_logits_metadata,
)

from octavo._engines.vllm import VLLM
from octavo.compat import deep_gemm


def take() -> None:
    """Every module must get all three, as DeepGEMM cannot read Octavo's metadata."""
    layer: Any = importlib.import_module("vllm.model_executor.layers.sparse_attn_indexer")
    if envs.VLLM_BATCH_INVARIANT:
        deep_gemm.set_batch_invariant(True)
    VLLM.replace(fp8_fp4_mqa_logits, deep_gemm.fp8_fp4_mqa_logits)
    VLLM.replace(fp8_fp4_paged_mqa_logits, _paged_logits)
    VLLM.replace(get_paged_mqa_logits_metadata, deep_gemm.get_paged_mqa_logits_metadata)
    layer.has_deep_gemm = lambda: True  # Elsewhere that would choose DeepGEMM's matmuls.


def _paged_logits(*arguments: Any, **options: Any) -> Any:
    if "max_model_len" in options:
        options["max_context_len"] = options.pop("max_model_len")
    return deep_gemm.fp8_fp4_paged_mqa_logits(*arguments, **options)
