import math

import pytest
import torch

from experts import stack
from octavo.compat import deep_gemm
from support import assert_exact, integers, operands, product, rows_of


def pair(x, by_column=False):
    return x.codes, deep_gemm.get_mn_major_tma_aligned_tensor(x.scales) if by_column else x.scales


def blank(*shape, device):
    return torch.full(shape, math.nan, dtype=torch.bfloat16, device=device)


@pytest.mark.parametrize("m", [0, 5, 130])
@pytest.mark.parametrize("block", [(128, 128), (1, 128)])
def test_dense(device, m, block):
    a, b = operands(m, 200, 384, device, block)
    d = blank(m, 200, device=device)
    deep_gemm.fp8_gemm_nt(pair(a, by_column=True), pair(b), d, disable_ue8m0_cast=True)
    assert_exact(d, a, b)


def test_dense_accumulates(device):
    a, b = operands(5, 200, 384, device)
    d = torch.full((5, 200), 3.0, device=device)
    deep_gemm.fp8_gemm_nt(pair(a), pair(b), d, c=d)
    assert torch.equal(d, product(a, b).float() + 3)
    with pytest.raises(ValueError, match=r"c: expected shape \[5, 200\]"):
        deep_gemm.fp8_gemm_nt(pair(a), pair(b), d, c=d[:1])


def test_contiguous(device):
    a, b = integers(256, 256, (1, 128), device), stack(3, 72, 256, (128, 128), device)
    ids = torch.tensor([2] * 5 + [-1] * 123 + [0] * 128, dtype=torch.int32, device=device)
    d = blank(256, 72, device=device)
    deep_gemm.m_grouped_fp8_gemm_nt_contiguous(pair(a, by_column=True), pair(b), d, ids)
    for expert, rows in [(2, slice(5)), (0, slice(128, None))]:
        assert_exact(d[rows], rows_of(a, rows), rows_of(b, expert))
    assert d[5:128].isnan().all()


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


def test_the_cap_on_sms_reaches_the_matmul(monkeypatch):
    seen = []
    monkeypatch.setattr(deep_gemm, "matmul", lambda *_, max_sms, **__: seen.append(max_sms))
    a, b = operands(1, 8, 128, "cpu")
    deep_gemm.set_num_sms(7)
    try:
        deep_gemm.fp8_gemm_nt(pair(a), pair(b), blank(1, 8, device="cpu"))
        assert (seen, deep_gemm.get_num_sms()) == ([7], 7)
    finally:
        deep_gemm.set_num_sms(0)
    assert (deep_gemm.get_num_sms() > 0) == torch.cuda.is_available()
