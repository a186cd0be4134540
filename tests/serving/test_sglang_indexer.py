"""SGLang's own indexer on Octavo's scores, and its wrappers of DeepGEMM on the drop-in package."""

import importlib
import sys
from unittest import mock

import pytest
import torch

pytest.importorskip("sglang", reason="`make test-serving` installs SGLang")

from experts import stack
from indexed import Paged, Ragged
from octavo.compat import deep_gemm
from octavo.compat.deep_gemm._settings import settings
from sglang_workers import built, serve
from support import assert_exact, operands, rows_of


def test_the_indexer_needs_no_deep_gemm(checkpoint, log):
    serve(checkpoint("fp8"), json_model_override_args='{"index_topk": 32}')
    assert log[0] == "Octavo scores the indexer's keys."
    module = importlib.import_module("sglang.srt.layers.attention.dsa.dsa_indexer")
    layer = module.Indexer.__new__(module.Indexer)

    ragged = Ragged([(0, 70), (0, 200)], heads=8)  # SGLang pads these heads.
    got, want = layer._mqa_logits(*ragged.operands()), ragged.expected_scores(200)
    assert torch.equal(got[want.isfinite()], want[want.isfinite()].float())

    paged = Paged([70, 200])
    schedule = module.resolve_paged_mqa_logits_metadata_fn()(
        paged.lengths, 64, module.resolve_num_sms()
    )
    got, want = (
        layer._paged_mqa_logits(*paged.operands(), schedule, 256),
        paged.expected_scores(256),
    )
    assert torch.equal(got[want.isfinite()], want[want.isfinite()].float())
    assert "deep_gemm" not in sys.modules


@pytest.mark.parametrize("is_asked", [False, True])
def test_batch_invariance_reaches_the_scores(checkpoint, is_asked, monkeypatch):
    monkeypatch.setattr(settings, "batch_invariant", False)
    built(
        checkpoint("fp8"), json_model_override_args='{"index_topk": 32}',
        enable_deterministic_inference=is_asked, attention_backend="triton",
    )  # fmt: skip
    assert settings.batch_invariant == is_asked


@pytest.fixture
def wrappers(monkeypatch):
    """A copy of the module, as SGLang imports it on an H100."""
    package = "sglang.srt.layers.deep_gemm_wrapper"
    monkeypatch.setattr(
        importlib.import_module(f"{package}.configurer"), "ENABLE_JIT_DEEPGEMM", True
    )
    spec = importlib.util.find_spec(f"{package}.entrypoint")
    with mock.patch.dict(sys.modules):
        deep_gemm.install()
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    monkeypatch.setattr(module.compile_utils, "_ENABLE_JIT_DEEPGEMM_PRECOMPILE", False)
    module._ensure_cuda = lambda pair: pair
    return module


def test_its_wrappers_of_deep_gemm(wrappers):
    a, b = operands(128, 72, 256, "cpu")
    tokens = a.codes, wrappers.get_mn_major_tma_aligned_tensor(a.scales)
    d = torch.empty(128, 72, dtype=torch.bfloat16)
    with wrappers.configure_deep_gemm_num_sms(7):
        wrappers.gemm_nt_f8f8bf16(tokens, (b.codes, b.scales), d)
    assert_exact(d, a, b)

    experts = stack(2, 72, 256, (128, 128), "cpu")
    weights = experts.codes, experts.scales
    with wrappers.contiguous_layout_alignment_scope(64):
        ids = torch.tensor([1, 0], dtype=torch.int32).repeat_interleave(64)
        wrappers.grouped_gemm_nt_f8f8bf16_contig(tokens, weights, d, ids)
    assert_exact(d[:64], rows_of(a, slice(64)), rows_of(experts, 1))

    masked = [each.unflatten(0, (2, 64)) for each in (a.codes, a.scales, d)]
    counts = torch.tensor([5, 0], dtype=torch.int32)
    wrappers.grouped_gemm_nt_f8f8bf16_masked(masked[:2], weights, masked[2], counts, 4)
    assert_exact(d[:5], rows_of(a, slice(5)), rows_of(experts, 0))
