import importlib.util
import math
import sys
from unittest import mock

import pytest
import torch

from deep_gemm_operands import pair
from experts import stack
from indexed import Paged, Ragged
from octavo import QuantizedTensor
from octavo.compat import deep_gemm
from octavo.compat.deep_gemm import _matmuls
from support import (
    FLOATS,
    GuardedOutput,
    assert_exact,
    assert_same_bits,
    expected_quantization,
    integers,
    operands,
    product,
    rows_of,
    values,
)


def blank(*shape, device):
    return torch.full(shape, math.nan, dtype=torch.bfloat16, device=device)


@pytest.mark.parametrize("m", [0, 5, 130])
@pytest.mark.parametrize("block", [(128, 128), (1, 128)])
def test_dense(device, m, block):
    a, b = operands(m, 200, 384, device, block)
    d = blank(m, 200, device=device)
    deep_gemm.fp8_gemm_nt(pair(a, by_column=True), pair(b), d, disable_ue8m0_cast=True)
    assert_exact(d, a, b)


def operators_of(call):
    """Those that it runs, with any that those run in turn."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        call()
    return [event.name for event in profile.events() if "::" in event.name]


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("k", [0, 101, 384])
def test_dense_accumulates(backend_device, k, dtype):
    a, b = operands(5, 202, k, backend_device)
    d = torch.randn(5, 202, device=backend_device).to(dtype)
    for c in (d, torch.randn(202, 5).to(d.device).T, d[0].half().clone().expand(5, -1)):
        want = (product(a, b).float() + c).to(dtype)
        deep_gemm.fp8_gemm_nt(pair(a), pair(b), d, c)
        assert torch.equal(d, want)


def test_dense_accumulates_in_batches_that_do_not_merge(device):
    a, b = stack(2, 3, 128, (1, 128), device), integers(8, 128, (128, 128), device)
    d = torch.ones(3, 2, 8, device=device).transpose(0, 1)
    deep_gemm.fp8_gemm_nt(pair(a), pair(b), d, d)
    assert torch.equal(d, product(a, b).float() + 1)


def test_a_bad_addend_is_refused_before_anything_is_written(device):
    a, b = operands(5, 200, 384, device)
    rows = torch.ones(6, 200, device=device)
    for c, complaint in [
        (rows[:1], r"c: expected shape \[5, 200\]"),
        (rows[:5].int(), "c: expected bf16, fp16 or fp32"),
        (rows[:5].to("meta"), "c: expected a tensor on"),
        (rows[1:], "out: expected memory of its own, but it overlaps c"),
    ]:
        with pytest.raises(ValueError, match=complaint):
            deep_gemm.fp8_gemm_nt(pair(a), pair(b), rows[:5], c)
    assert (rows == 1).all()


def test_an_addend_and_column_major_scales_take_no_other_operator(device):
    a, b = (pair(each) for each in operands(5, 200, 384, device))
    c, d = blank(5, 200, device=device), blank(5, 200, device=device)
    assert operators_of(lambda: deep_gemm.fp8_gemm_nt(a, b, d, c)) == ["octavo::matmul_out"]

    a = pair(stack(3, 10, 256, (1, 128), device), by_column=True)
    b, d = pair(stack(3, 72, 256, (128, 128), device)), blank(3, 10, 72, device=device)
    counts = torch.tensor([10, 0, 3], device=device)
    ran = operators_of(lambda: deep_gemm.m_grouped_fp8_gemm_nt_masked(a, b, d, counts, 4))
    assert ran == ["octavo::grouped_matmul_out"]


@pytest.fixture(autouse=True)
def _default_settings():
    yield
    deep_gemm.set_mk_alignment_for_contiguous_layout(128)
    deep_gemm.set_batch_invariant(False)
    deep_gemm.set_num_sms(0)


def test_recipes_by_position_and_by_operand(device):
    a, b = operands(5, 200, 384, device, (64, 32))
    for rest, options in [
        ((None, (1, 64, 32)), {}),
        ((), {"recipe_a": (1, 32), "recipe_b": (64, 32)}),
    ]:
        d = blank(5, 200, device=device)
        deep_gemm.fp8_fp4_gemm_nt(pair(a), pair(b), d, *rest, **options)
        assert_exact(d, a, b)


@pytest.mark.parametrize("majors", ["nn", "tn", "tt"])
def test_transposed_operands(device, majors):
    a, b = operands(5, 200, 384, device)
    first = [each.T for each in pair(a)] if majors[0] == "t" else pair(a)
    second = [each.T for each in pair(b)] if majors[1] == "n" else pair(b)
    d = blank(5, 200, device=device)
    getattr(deep_gemm, f"fp8_gemm_{majors}")(first, second, d)
    assert_exact(d, a, b)


def contiguous(counts, alignment, device, order=None):
    """An expert for each row, the experts' ends, and each one's rows."""
    ids, spans = [], {}
    for expert in order or range(len(counts)):
        spans[expert] = slice(len(ids), len(ids) + counts[expert])
        ids += [expert] * counts[expert] + [-1] * (-counts[expert] % alignment)
    lists = ids + [-1] * alignment, [span.stop for span in spans.values()]
    return *(torch.tensor(each, dtype=torch.int32, device=device) for each in lists), spans


@pytest.mark.parametrize("alignment", [48, 128, 256])
@pytest.mark.parametrize("name", ["m_indices", "grouped_layout"])
def test_an_expert_for_each_row(device, alignment, name):
    ids, _, spans = contiguous([128, 0, 5], alignment, device, order=[2, 1, 0])
    a, b = integers(len(ids), 256, (1, 128), device), stack(3, 75, 256, (128, 128), device)
    d = GuardedOutput(len(ids), 75, torch.bfloat16, device, gap=5)
    deep_gemm.set_mk_alignment_for_contiguous_layout(alignment)
    deep_gemm.m_grouped_fp8_gemm_nt_contiguous(pair(a, True), pair(b), d.view, **{name: ids})
    for expert, rows in spans.items():
        assert_exact(d.view[rows], rows_of(a, rows), rows_of(b, expert))
    assert (d.view[ids < 0] == 0).all()
    d.assert_surroundings_untouched()


def test_two_runs_of_one_expert_need_the_usual_alignment():
    a, b = integers(48, 128, (1, 128), "cpu"), stack(2, 8, 128, (128, 128), "cpu")
    ids, d = torch.tensor([0, 1, 0]).repeat_interleave(16), blank(48, 8, device="cpu")
    deep_gemm.set_mk_alignment_for_contiguous_layout(16)
    with pytest.raises(ValueError, match="grouped_layout: expected at most one run"):
        deep_gemm.m_grouped_fp8_gemm_nt_contiguous(pair(a), pair(b), d, ids)
    assert d.isnan().all()


@pytest.mark.parametrize("alignment", [48, 128])
@pytest.mark.parametrize("clears", [False, True])
def test_the_experts_ends(device, alignment, clears):
    ids, ends, spans = contiguous([0, 130, 0, 48, 5, 0], alignment, device)
    a, b = integers(len(ids), 256, (1, 128), device), stack(6, 75, 256, (128, 128), device)
    d = blank(len(ids), 75, device=device)
    deep_gemm.set_mk_alignment_for_contiguous_layout(alignment)
    deep_gemm.m_grouped_fp8_fp4_gemm_nt_contiguous(
        pair(a), pair(b), d, ends, use_psum_layout=True, ensure_zero_padding=clears
    )
    for expert, rows in spans.items():
        assert_exact(d[rows], rows_of(a, rows), rows_of(b, expert))
    padding = d[ids < 0][:-alignment]
    assert (padding == 0 if clears else padding.isnan()).all()
    assert d[-alignment:].isnan().all()


@pytest.mark.parametrize(
    ("layout", "k", "message"),
    [
        ([140, 5], 128, "expected expert 1 to end from row 256 to 384, got 5"),
        ([5, 100], 128, "expected expert 1 to end from row 128 to 384, got 100"),
        ([-3, 140], 128, "expected expert 0 to end from row 0 to 384, got -3"),
        ([5, 999], 128, "expected expert 1 to end from row 128 to 384, got 999"),
        ([9] + [-1] * 383, 128, "expected -1 or one of 2 experts, got 9 in row 0"),
        ([0] * 383, 128, r"grouped_layout: expected shape \[384\]"),
        ([5, 5], 256, "b: expected"),
        ([0] + [-1] * 383, 256, "b: expected"),
    ],
)
def test_a_refused_contiguous_call_writes_nothing(device, layout, k, message, monkeypatch):
    monkeypatch.setenv("OCTAVO_CHECK_GROUPS", "1")
    a, b = integers(384, 128, (1, 128), device), stack(2, 8, k, (128, 128), device)
    d, indices = blank(384, 8, device=device), torch.tensor(layout, device=device)
    for call, both in [
        (deep_gemm.m_grouped_fp8_gemm_nt_contiguous, (pair(a), pair(b))),
        (deep_gemm.m_grouped_bf16_gemm_nt_contiguous, (a.codes.bfloat16(), b.codes.bfloat16())),
    ]:
        with pytest.raises(ValueError, match=message):
            call(*both, d, indices, use_psum_layout=len(layout) == 2)
        assert d.isnan().all()


def test_a_contiguous_call_compiles_whole(device):
    ids, ends, _ = contiguous([130, 0, 5], 128, device)
    a, b = integers(len(ids), 128, (1, 128), device), stack(3, 8, 128, (128, 128), device)

    def both():
        d = torch.ones(2, len(ids), 8, device=device)
        deep_gemm.m_grouped_fp8_gemm_nt_contiguous(pair(a), pair(b), d[0], ids)
        deep_gemm.m_grouped_fp8_gemm_nt_contiguous(
            pair(a), pair(b), d[1], ends, use_psum_layout=True
        )
        return d

    assert torch.equal(torch.compile(both, fullgraph=True, backend="aot_eager")(), both())


def test_a_matmul_for_each_head(device):
    a, b = stack(5, 3, 256, (1, 128), device), stack(3, 72, 256, (128, 128), device)
    d = blank(5, 3, 72, device=device)
    deep_gemm.fp8_einsum("bhr,hdr->bhd", pair(a), pair(b), d, use_128x4_sfd_layout=False)
    assert torch.equal(d, torch.einsum("bhr,hdr->bhd", values(a), values(b)).to(d.dtype))
    with pytest.raises(ValueError, match="expected 3 axes and the same heads"):
        deep_gemm.fp8_einsum("bhr,hdr->bhd", pair(a), pair(b), d[:, :2])


def small(*shape, device, dtype=torch.bfloat16):
    return torch.randint(-3, 4, shape, device=device).to(dtype)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_bf16_dense(device, dtype):
    a, b = small(5, 64, device=device), small(24, 64, device=device)
    d, want = torch.ones(5, 24, dtype=dtype, device=device), a.float() @ b.float().T
    deep_gemm.bf16_gemm_nt(a, b, d, c=d)
    assert torch.equal(d.float(), want + 1)
    deep_gemm.bf16_gemm_nn(a, torch.nn.Parameter(b.T), d)
    assert torch.equal(d.float(), want)
    deep_gemm.use_deterministic_algorithms(True)
    with pytest.raises(NotImplementedError, match="cannot make it batch invariant"):
        deep_gemm.bf16_gemm_nt(a, b, d)


@pytest.mark.parametrize("has_ends", [False, True])
def test_bf16_grouped(device, has_ends):
    ids, ends, _ = contiguous([130, 0, 5], 128, device, None if has_ends else [2, 1, 0])
    a, b = small(len(ids), 64, device=device), small(3, 24, 64, device=device)
    d = blank(len(ids), 24, device=device)
    layout = ends if has_ends else ids
    deep_gemm.m_grouped_bf16_gemm_nt_contiguous(a, b, d, layout, use_psum_layout=has_ends)
    assert torch.equal(d, torch.einsum("mk,mnk->mn", a, b[ids]) * (ids >= 0)[:, None])
    masked = blank(3, 4, 24, device=device)
    deep_gemm.m_grouped_bf16_gemm_nt_masked(a[:12].view(3, 4, 64), b, masked, ends.clamp(max=4), 4)
    assert torch.equal(masked[2], a[8:12] @ b[2].T)


@pytest.mark.parametrize("splits", [None, 3])
def test_the_product_before_a_norm(device, splits):
    a, b = small(5, 64, device=device), small(24, 64, device=device, dtype=torch.float32)
    leading = [splits] if splits else []
    d, squares = (torch.ones(*leading, *shape, device=device) for shape in ([5, 24], [5]))
    deep_gemm.tf32_hc_prenorm_gemm(a, b, d, squares, splits)
    assert torch.equal(d.view(-1, 5, 24).sum(0), a.float() @ b.T)
    assert torch.equal(squares.view(-1, 5).sum(0), a.float().square().sum(1))


@pytest.mark.parametrize("name", ["m_grouped_fp8_gemm_nt_masked", "fp8_m_grouped_gemm_nt_masked"])
def test_masked(device, name):
    a, b = stack(3, 10, 256, (1, 128), device), stack(3, 72, 256, (128, 128), device)
    counts, d = [10, 0, 3], blank(3, 10, 72, device=device)
    masked_m = torch.tensor(counts, dtype=torch.int32, device=device)
    getattr(deep_gemm, name)(pair(a, by_column=True), pair(b), d, masked_m, 4)
    for expert, count in enumerate(counts):
        assert_exact(
            d[expert, :count], rows_of(rows_of(a, expert), slice(count)), rows_of(b, expert)
        )
        assert d[expert, count:].isnan().all()


def test_layout_helpers():
    scales = torch.rand(2, 5, 3)
    aligned = deep_gemm.get_mn_major_tma_aligned_tensor(scales)
    assert torch.equal(aligned, scales)
    assert aligned.stride() == (24, 1, 8)
    assert deep_gemm.get_mn_major_tma_aligned_tensor(aligned) is aligned
    assert deep_gemm.get_mk_alignment_for_contiguous_layout() == 128


def test_scales_in_the_required_layout():
    blocks, rows = torch.rand(2, 2, 3), torch.rand(5, 3)
    transform = deep_gemm.transform_sf_into_required_layout
    assert transform(sf=blocks, mn=200, k=384, recipe=(1, 128, 128), num_groups=2) is blocks
    for recipe, is_sfa in [((1, 128, 128), True), ((1, 128), None)]:
        got = transform(rows, 5, 384, recipe, is_sfa=is_sfa)
        assert (got.tolist(), got.stride()) == (rows.tolist(), (1, 8))
    with pytest.raises(ValueError, match=r"sf: expected shape \[1, 3\]"):
        transform(rows, 5, 384, (1, 128, 128), is_sfa=False)


def test_casts():
    x = torch.randn(130, 200)
    casts = {(1, 128): deep_gemm.per_token_cast_to_fp8, (128, 128): deep_gemm.per_block_cast_to_fp8}
    for block, cast in casts.items():
        got = QuantizedTensor(*cast(x, use_ue8m0=True), block)
        assert_same_bits(got, expected_quantization(x, block, ue8m0=True))
    sizes = torch.tensor([0, 1e-40, -0.3, 1, 1 + 2**-23, 3e38])
    assert deep_gemm.ceil_to_ue8m0(sizes).log2().tolist() == [-126, -126, -1, 0, 1, 127]
    assert deep_gemm.utils.get_tma_aligned_size(5, 4) == 8


def test_the_settings_reach_the_matmul(monkeypatch):
    seen = []
    monkeypatch.setattr(_matmuls, "matmul", lambda *_, out, **options: seen.append(options))
    a, b = operands(1, 8, 128, "cpu")
    deep_gemm.set_num_sms(7)
    deep_gemm.set_batch_invariant(True)
    deep_gemm.fp8_gemm_nt(pair(a), pair(b), blank(1, 8, device="cpu"))
    assert (seen, deep_gemm.get_num_sms()) == ([{"batch_invariant": True, "max_sms": 7}], 7)
    deep_gemm.set_num_sms(0)
    assert (deep_gemm.get_num_sms() > 0) == torch.cuda.is_available()


def test_it_says_why_it_lacks_a_call():
    with pytest.raises(NotImplementedError, match="only for training"):
        deep_gemm.k_grouped_fp8_gemm_nt_contiguous()
    with pytest.raises(NotImplementedError, match="only for Blackwell"):
        deep_gemm.utils.layout.get_mn_major_tma_aligned_packed_ue8m0_tensor(torch.ones(4, 4))
    with pytest.raises(AttributeError, match="only for Blackwell"):
        deep_gemm.fp8_fp4_sparse_mqa_logits()
    with pytest.raises(AttributeError, match="has no attribute 'fp8_gem'"):
        deep_gemm.fp8_gem()
    (codes, scales), d = pair(integers(4, 128, (1, 128), "cpu")), blank(4, 4, device="cpu")
    for b in [(codes.view(torch.int8), scales), (codes, scales.int())]:
        with pytest.raises(NotImplementedError, match=r"in b.* is only for Blackwell"):
            deep_gemm.fp8_fp4_gemm_nt((codes, scales), b, d)


def test_it_can_be_imported_by_the_originals_name():
    with mock.patch.dict(sys.modules):
        sys.modules.pop("deep_gemm", None)
        deep_gemm.install()
        assert importlib.import_module("deep_gemm.utils.layout") is deep_gemm.utils.layout
        assert importlib.util.find_spec("deep_gemm") is deep_gemm.__spec__
        sys.modules["deep_gemm"] = math
        with pytest.raises(RuntimeError, match="before the original is imported"):
            deep_gemm.install()


def test_prefill_logits_in_each_form(device):
    rows = Ragged([(3, 70), (0, 0), (65, 300)], heads=32)
    q, *rest = rows.arguments(device)
    compressed = rows.expected_scores(235)
    by_key = torch.stack(
        [
            own.roll(int(start))
            for own, start in zip(rows.expected_scores(300), rows.starts, strict=True)
        ]
    )
    assert torch.equal(deep_gemm.fp8_mqa_logits(q, *rest).cpu(), by_key.float())
    legacy = False, 0, torch.bfloat16, deep_gemm.get_mqa_logits_metadata_legacy(*rest[2:], 300, 32)
    for got, want in [
        (deep_gemm.fp8_fp4_mqa_logits_legacy(q, *rest, *legacy), by_key),
        (deep_gemm.fp8_mqa_logits(q, *rest, clean_logits=False), by_key),
        (deep_gemm.fp8_mqa_logits(q, *rest, False, 235), compressed),
        (deep_gemm.fp8_fp4_mqa_logits((q, None), *rest, False, 235, torch.bfloat16), compressed),
        (deep_gemm.fp8_fp4_mqa_logits((q, None), *rest, 235, torch.bfloat16), compressed),
        (deep_gemm.fp8_fp4_mqa_logits((q, None), *rest, max_seqlen_k=235), compressed),
    ]:
        assert (got.shape, got.stride(0) * got.itemsize % 1024) == (want.shape, 0)
        assert torch.equal(got.cpu()[want.isfinite()], want[want.isfinite()].to(got.dtype))
    with pytest.raises(NotImplementedError, match="only for Blackwell"):
        deep_gemm.fp8_fp4_mqa_logits((q, q), *rest, 235)


def test_invariant_prefill_logits_have_the_bits_of_paged_ones(device):
    rows = Paged([300], 2, exact=False)
    deep_gemm.set_batch_invariant(True)
    got = deep_gemm.fp8_mqa_logits(*rows.as_ragged().arguments(device))
    assert torch.equal(got.cpu(), rows.scores(device, max_length=300))


def test_paged_logits_in_each_form(device):
    rows = Paged([70, 0, 130], 3)
    q, cache, weights, lengths, table = rows.arguments(device)
    metadata = deep_gemm.get_paged_mqa_logits_metadata(lengths, 64, 132)
    assert (metadata.shape, metadata.dtype) == ((133, 2), torch.int32)
    rest = table, metadata, 1000
    cleaned = deep_gemm.fp8_paged_mqa_logits(q, cache, weights, lengths[:, -1], *rest, True)
    assert torch.equal(cleaned.cpu(), rows.expected_scores(1000).float())

    rows.lengths = rows.lengths[:, -1:].expand(-1, 3)
    want = rows.expected_scores(1000)
    for got in [
        deep_gemm.fp8_paged_mqa_logits(q, cache, weights, lengths, *rest, clean_logits=False),
        deep_gemm.fp8_fp4_paged_mqa_logits((q, None), cache, weights, lengths, *rest, False),
        deep_gemm.fp8_fp4_paged_mqa_logits(
            (q, None), cache, weights, lengths, *rest, torch.bfloat16
        ),
    ]:
        assert got.stride() == (1024, 1)
        assert torch.equal(got.cpu()[want.isfinite()], want[want.isfinite()].to(got.dtype))
