import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import octavo
from experts import gated
from support import (
    FLOATS,
    assert_same_bits,
    embed,
    expected_quantization,
    normalised,
    spread,
    values,
)

BLOCKS = st.sampled_from([128, 128, 32, 96, 256, 1024, 7, None])
WIDTHS = st.integers(1, 300) | st.sampled_from([128, 768, 1368, 7168, 9000])


def assert_quantizes(got, want, *, ue8m0=False):
    """`want` is exact, so only a value within fp32's error of a tie may take the other code."""
    exact = expected_quantization(want, got.block, ue8m0=ue8m0)
    torch.testing.assert_close(got.scales, exact.scales, rtol=2e-6, atol=0)
    noise = 1e-5 * want.abs() + 1e-9 * spread(got.scales, got.block, got.shape)
    assert ((values(got) - want).abs() <= (values(exact) - want).abs() + noise).all()


@given(
    rows=st.integers(1, 20),
    width=WIDTHS,
    block=BLOCKS,
    dtype=st.sampled_from(FLOATS),
    limit=st.sampled_from([None, 1.5]),
    gap=st.sampled_from([0, 8, 3]),
)
def test_silu_mul(device, rows, width, block, dtype, limit, gap):
    gate_up = embed((3 * torch.randn(rows, 2 * width, device=device)).to(dtype), gap=gap)
    got = octavo.silu_mul_quantize(gate_up, block, limit=limit)
    assert got.block == (1, block or width)
    assert_quantizes(got, gated(gate_up, limit))
    assert_same_bits(got, octavo.silu_mul_quantize(gate_up.cpu(), block, limit=limit))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_silu_of_every_16_bit_value(device, dtype):
    gate = torch.arange(-(2**15), 2**15, dtype=torch.int16, device=device).view(dtype)
    gate_up = torch.stack([gate, torch.ones_like(gate)], 1)[gate.isfinite()]
    # With one value to a block, its scale is its magnitude.
    got = octavo.silu_mul_quantize(gate_up, floor=1e-35)
    torch.testing.assert_close(values(got), gated(gate_up), rtol=1.2e-6, atol=1e-35)
    assert_same_bits(got, octavo.silu_mul_quantize(gate_up.cpu(), floor=1e-35))


@pytest.mark.parametrize("limit", [None, 7.0])
@pytest.mark.parametrize("col", [130, 256 + 130])
def test_a_nan_shows_in_its_own_blocks_scale(device, col, limit):
    gate_up = torch.randn(2, 512, device=device)
    gate_up[1, col] = math.nan
    scales = octavo.silu_mul_quantize(gate_up, limit=limit).scales
    assert scales.isfinite().tolist() == [[True, True], [True, False]]


@pytest.mark.parametrize("index", [torch.int32, torch.int64])
@pytest.mark.parametrize(("width", "block"), [(256, 128), (2048, None), (100, 32)])
def test_masked_silu_mul_reads_only_counted_rows(device, width, block, index):
    counts = torch.tensor([0, 40, 1, 33], dtype=index, device=device)
    gate_up = torch.randn(4, 40, 2 * width, device=device).bfloat16()
    counted = torch.arange(40, device=device) < counts[:, None]
    want = octavo.silu_mul_quantize(gate_up[counted], block)
    gate_up[~counted] = math.nan
    got = octavo.silu_mul_quantize(gate_up, block, counts=counts)
    assert_same_bits(got.codes.view(torch.uint8)[counted], want.codes.view(torch.uint8))
    assert_same_bits(got.scales[counted], want.scales)


@given(
    rows=st.integers(1, 9),
    width=WIDTHS,
    block=BLOCKS,
    dtype=st.sampled_from(FLOATS),
    weight_dtype=st.sampled_from(FLOATS),
    adds=st.booleans(),
    gap=st.sampled_from([0, 8, 3]),
)
def test_rms_norm(device, rows, width, block, dtype, weight_dtype, adds, gap):
    x, before = torch.randn(2, rows, width, device=device).to(dtype)
    weight = torch.randn(width, device=device).to(weight_dtype)
    residual = embed(before, gap=gap) if adds else None
    got = octavo.rms_norm_quantize(x, weight, block, residual=residual, epsilon=0.01)
    total = x + before if adds else x
    if adds:
        assert_same_bits(residual.contiguous(), total)
    assert_quantizes(got, normalised(total, weight, 0.01))
    assert_same_bits(got, octavo.rms_norm_quantize(total.cpu(), weight.cpu(), block, epsilon=0.01))


def test_rms_norm_of_zeros_is_zeros(device):
    got = octavo.rms_norm_quantize(
        torch.zeros(2, 256, device=device), torch.ones(256, device=device)
    )
    assert (values(got) == 0).all()


def test_rms_norm_shows_an_overflow(device):
    x = torch.tensor([[1e20], [1e18]], device=device).repeat(1, 16)
    scales = octavo.rms_norm_quantize(x, x.new_ones(16)).scales
    assert scales.isfinite().tolist() == [[False], [True]]


def test_a_residual_with_no_view_is_updated_too(device):
    x = torch.randn(3, 4, 128, device=device)
    residual = torch.randn(4, 3, 128, device=device).transpose(0, 1)
    total, weight = x + residual, torch.ones(128, device=device)
    got = octavo.rms_norm_quantize(x, weight, residual=residual)
    assert torch.equal(residual, total)
    assert_same_bits(got, octavo.rms_norm_quantize(total, weight))


def test_scale_formats_and_layouts(device):
    x, weight = torch.randn(7, 512, device=device), torch.randn(512, device=device)
    options = {"scale_format": "ue8m0", "scale_layout": "column_major"}
    for got, want in [
        (octavo.silu_mul_quantize(x, **options), gated(x)),
        (octavo.rms_norm_quantize(x, weight, **options), normalised(x, weight)),
    ]:
        assert got.scales.stride() == (1, 8)
        assert_quantizes(got, want, ue8m0=True)


@pytest.mark.parametrize("shape", [(0, 256), (4, 0), (2, 0, 256)])
def test_empty_inputs(device, shape):
    x = torch.empty(shape, device=device)
    assert octavo.silu_mul_quantize(x).shape == (*shape[:-1], shape[-1] // 2)
    assert octavo.rms_norm_quantize(x, x.new_ones(shape[-1])).shape == shape


@pytest.mark.gpu
@pytest.mark.parametrize(("width", "block"), [(768, 128), (1368, None), (100, 32)])
def test_many_rows(width, block):
    x = torch.randn(20_001, 2 * width, device="cuda").bfloat16()
    assert_quantizes(octavo.silu_mul_quantize(x, block), gated(x))
    assert_quantizes(octavo.rms_norm_quantize(x, x[0], block), normalised(x, x[0]))
