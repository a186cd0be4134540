"""`octavo.compat.deep_gemm` beside DeepGEMM 2.9 itself, on the same random operands."""

import pytest
import torch

from deep_gemm_operands import pair
from experts import stack
from indexed import Paged, Ragged
from octavo.compat import deep_gemm
from support import error_bound, normals, operands, rows_of

pytestmark = pytest.mark.hopper

N, K = 576, 1024
BLOCK = (128, 128)
DEVICE = "cuda"


@pytest.fixture(scope="module")
def packages():
    return deep_gemm, pytest.importorskip("deep_gemm", minversion="2.9")


def results(packages, name, a, b, *rest, **options):
    shape = *a.shape[:-1], N
    outs = [torch.full(shape, torch.nan, dtype=torch.bfloat16, device=DEVICE) for _ in packages]
    for package, out in zip(packages, outs, strict=True):
        getattr(package, name)(pair(a, by_column=True), pair(b), out, *rest, **options)
    return outs


def assert_agree(ours, theirs, a, b):
    """They get no more room than one of them has from the exact product."""
    rounding = torch.finfo(theirs.dtype).eps * theirs.double().abs()
    difference = ours.double() - theirs.double()
    assert (difference.abs() <= error_bound(a, b) + rounding).all()
    assert (difference.norm(dim=-1) <= 4e-3 * theirs.double().norm(dim=-1)).all()


@pytest.mark.parametrize("m", [3, 300])
def test_dense(packages, m):
    a, b = operands(m, N, K, DEVICE, make=normals)
    assert_agree(*results(packages, "fp8_gemm_nt", a, b), a, b)


def test_dense_with_an_addend(packages):
    a, b = operands(256, N, K, DEVICE, (1, 128), normals)
    c = torch.randn(256, N, device=DEVICE)
    outs, pairs = (c.clone(), c.clone()), [pair(each, by_column=True) for each in (a, b)]
    for package, out in zip(packages, outs, strict=True):
        package.fp8_gemm_nt(*pairs, out, out, recipe=(1, 1, 128))
    assert_agree(*outs, a, b)


@pytest.mark.parametrize("use_psum_layout", [False, True])
def test_contiguous(packages, use_psum_layout):
    spans = [slice(0, 100), slice(128, 128), slice(128, 384), slice(384, 385)]
    a, b = normals(512, K, (1, 128), DEVICE), stack(len(spans), N, K, BLOCK, DEVICE, normals)
    ids = torch.full((512,), -1, dtype=torch.int32, device=DEVICE)
    for expert, span in enumerate(spans):
        ids[span] = expert
    a.codes.view(torch.uint8)[ids < 0] = 0
    layout = ids.new_tensor([span.stop for span in spans]) if use_psum_layout else ids
    name = "m_grouped_fp8_gemm_nt_contiguous"
    ours, theirs = results(packages, name, a, b, layout, use_psum_layout=use_psum_layout)
    for expert, span in enumerate(spans):
        assert_agree(ours[span], theirs[span], rows_of(a, span), rows_of(b, expert))
    assert not ours[ids < 0].any()


def test_masked(packages):
    counts = [70, 0, 256, 1]
    a = stack(len(counts), 256, K, (1, 128), DEVICE, normals)
    b = stack(len(counts), N, K, BLOCK, DEVICE, normals)
    masked_m = torch.tensor(counts, dtype=torch.int32, device=DEVICE)
    ours, theirs = results(packages, "m_grouped_fp8_gemm_nt_masked", a, b, masked_m, 80)
    for expert, count in enumerate(counts):
        own = rows_of(rows_of(a, expert), slice(count)), rows_of(b, expert)
        assert_agree(ours[expert, :count], theirs[expert, :count], *own)


def assert_scores_agree(ours, theirs, lengths):
    for our_row, their_row, length in zip(ours, theirs, lengths.tolist(), strict=True):
        got, want = our_row[:length], their_row[:length]
        assert (got - want).norm() < 1e-3 * want.norm()


@pytest.mark.parametrize("heads", [32, 64])
def test_scores(packages, heads):
    case = Ragged([(7 * i, 300 + 11 * i) for i in range(64)], 1024, heads, exact=False)
    q, keys, weights, starts, ends = case.arguments(DEVICE)
    arguments = (q, None), keys, weights, starts.contiguous(), ends.contiguous(), 1024
    scores = (package.fp8_fp4_mqa_logits(*arguments) for package in packages)
    assert_scores_agree(*scores, ends - starts)


@pytest.mark.parametrize("tokens", [1, 2])
def test_paged_scores(packages, tokens):
    case = Paged([70, 3000, 512], tokens, exact=False)
    q, cache, weights, lengths, table = case.arguments(DEVICE)

    def scores(package):
        schedule = package.get_paged_mqa_logits_metadata(lengths, 64, package.get_num_sms())
        operands = (q, None), cache, weights, lengths, table.where(table < len(cache), 0)
        return package.fp8_fp4_paged_mqa_logits(*operands, schedule, 4096)

    assert_scores_agree(*map(scores, packages), lengths.flatten())
