"""vLLM's own indexer layer on Octavo's scores, and its DeepGEMM layers on the drop-in package."""

import importlib
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

pytest.importorskip("vllm", reason="`make test-serving` installs vLLM")

from indexed import Paged, best
from octavo import indexer
from octavo.compat.deep_gemm._settings import settings
from vllm_workers import serve

K = 32


class TopK:
    """vLLM's wheel has its top-k and its gather only for a GPU."""

    def __call__(self, logits, lengths, _next_n, out, *_):
        self.forward_prefill(logits, None, lengths.flatten(), out)

    def forward_prefill(self, logits, _starts, ends, out, *_):
        out.copy_(torch.stack([best(row[:end], K) for row, end in zip(logits, ends, strict=True)]))

    takes_bf16_logits = prefill_takes_bf16_logits = staticmethod(lambda *_: False)


def gather(cache, codes, scales, table, offsets):
    indexer.gather(cache, table, offsets, (codes, scales.view(torch.float32)))


@pytest.fixture
def layer(checkpoint, log, monkeypatch):
    serve(checkpoint("fp8"), hf_overrides={"index_topk": K})
    assert log[0] == "Octavo scores the indexer's keys."
    module = importlib.import_module("vllm.model_executor.layers.sparse_attn_indexer")
    buffers = SimpleNamespace(
        get_simultaneous=lambda *specs: [torch.empty(shape, dtype=dtype) for shape, dtype in specs]
    )
    monkeypatch.setattr(module, "current_workspace_manager", lambda: buffers)
    monkeypatch.setattr(module, "get_indexer_topk", lambda _: TopK())
    monkeypatch.setattr(module.ops, "cp_gather_indexer_k_quant_cache", gather)
    return module


@pytest.mark.parametrize("tokens", [1, 3])
def test_a_step_of_decoding_and_prefill(layer, tokens, monkeypatch):
    """The first two requests decode, and the others are a prefill."""
    kinds = importlib.import_module("vllm.v1.attention.backends.mla.indexer")
    rows = Paged([130, 20, 70, 200], tokens)
    offsets = torch.tensor([0, 70, 270], dtype=torch.int32)
    starts = offsets[:-1].repeat_interleave(tokens)
    chunk = kinds.DeepseekV32IndexerPrefillChunkMetadata(
        rows.table[2:], starts, starts + rows.lengths[2:].flatten(), offsets, None, 270, 200,
        2 * tokens, 4 * tokens, 2, local_cu_seq_lens=offsets, local_total_seq_lens=270,
        max_local_total_seq_lens=270,
    )  # fmt: skip
    schedule = kinds.get_paged_mqa_logits_metadata(rows.lengths[:2], 64, 132, indices=None)
    decode = kinds.DeepSeekV32IndexerDecodeMetadata(
        rows.table[:2], rows.lengths[:2], torch.tensor([tokens] * 2), False, schedule
    )
    metadata = kinds.DeepseekV32IndexerMetadata(
        rows.lengths[:, -1], 200, torch.zeros(4 * tokens), 2, 2 * tokens, 2, 2 * tokens, decode,
        kinds.DeepseekV32IndexerPrefillMetadata([chunk]),
    )  # fmt: skip
    context = SimpleNamespace(attn_metadata={"keys": metadata})
    monkeypatch.setattr(layer, "get_forward_context", lambda: context)

    q, out = rows.q.flatten(0, 1), torch.zeros(4 * tokens, K, dtype=torch.int32)
    layer.sparse_attn_indexer(
        q, "keys", rows.cache[:, :, 0], q, None, None, rows.weights, 128, "ue8m0", K, 128, 4096,
        270, out, True, False, False, "",
    )  # fmt: skip
    assert torch.equal(out, rows.expected_best(K))
    assert layer.has_deep_gemm()


@pytest.mark.parametrize("is_asked", [False, True])
def test_batch_invariance_reaches_the_scores(checkpoint, is_asked, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", str(int(is_asked)))
    monkeypatch.setattr(settings, "batch_invariant", False)
    serve(checkpoint("fp8"), hf_overrides={"index_topk": K})
    assert settings.batch_invariant == is_asked


def test_its_deep_gemm_layers_agree_with_its_triton_layers():
    program = Path(__file__).with_name("vllm_deep_gemm.py")
    subprocess.run([sys.executable, program], check=True)
