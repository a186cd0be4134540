import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import octavo
from experts import gated
from support import FLOATS, assert_same_bits, embed, normalised

ROWS = {
    "rows": st.integers(1, 5),
    "width": st.integers(1, 300) | st.sampled_from([4096, 8192, 14336, 8200]),
    "dtype": st.sampled_from(FLOATS),
    "scale_dtype": st.sampled_from(FLOATS),
    "gap": st.sampled_from([0, 0, 8, 3]),
}


def expected_rows(x, scale_dtype=torch.float32):
    x = x.float().cpu()  # A GPU would multiply by 1 / 127.
    scales = (x.abs().amax(-1, keepdim=True).clamp(min=1e-4) / 127).to(scale_dtype)
    return (x / scales.float()).round().clamp(-127, 127).to(torch.int8), scales


def assert_same_rows(got, want):
    for name, part in vars(got).items():
        assert_same_bits(part.contiguous(), getattr(want, name).contiguous())


def assert_quantizes(got, want):
    """`want` is exact. A value within fp32's error of a tie may take either code."""
    scales, rounding = got.scales.double(), torch.finfo(got.scales.dtype).eps + 2e-6
    exact = want.abs().amax(1, keepdim=True).clamp(min=1e-4) / 127
    torch.testing.assert_close(scales, exact, rtol=rounding, atol=2**-25)
    assert ((got.codes - (want / scales).clamp(-127, 127)).abs() <= 0.501).all()
    assert torch.equal(got.sums, got.codes.sum(1, keepdim=True) * got.scales.float())


@given(**ROWS)
def test_rows_have_the_defined_bits(device, rows, width, dtype, scale_dtype, gap):
    x = embed(torch.randn(rows, width, device=device).to(dtype), gap=gap)
    got = octavo.quantize_int8(x, sums=True, scale_dtype=scale_dtype)
    codes, scales = expected_rows(x, scale_dtype)
    assert_same_bits(got.codes, codes)
    assert torch.equal(got.scales.cpu(), scales)
    assert_quantizes(got, x.double())
    assert_same_rows(got, octavo.quantize_int8(x.cpu(), sums=True, scale_dtype=scale_dtype))


def test_values_around_every_tie(device):
    amax = torch.rand(2000, 1) + 1
    ties = ((torch.arange(-127, 127) + 0.5) * (amax / 127)).view(torch.int32)
    near = torch.cat([ties + step for step in range(-2, 3)], 1).view(torch.float32)
    x = torch.cat([near, amax.expand(-1, 10)], 1)
    assert_same_bits(octavo.quantize_int8(x.to(device)).codes, expected_rows(x)[0])


@given(**ROWS, limit=st.sampled_from([None, 1.5]))
def test_silu_mul(device, rows, width, dtype, scale_dtype, gap, limit):
    gate_up = embed(torch.randn(rows, 2 * width, device=device).to(dtype), gap=gap)
    options = {"limit": limit, "sums": True, "scale_dtype": scale_dtype}
    got = octavo.silu_mul_quantize_int8(gate_up, **options)
    assert_quantizes(got, gated(gate_up, limit))
    assert_same_rows(got, octavo.silu_mul_quantize_int8(gate_up.cpu(), **options))


@given(**ROWS, adds=st.booleans())
def test_rms_norm(device, rows, width, dtype, scale_dtype, gap, adds):
    x, before = torch.randn(2, rows, width, device=device).to(dtype)
    weight = torch.randn(width, device=device).to(scale_dtype)
    residual, total = (embed(before, gap=gap), x + before) if adds else (None, x)
    options = {"epsilon": 0.01, "sums": True, "scale_dtype": scale_dtype}
    got = octavo.rms_norm_quantize_int8(x, weight, residual=residual, **options)
    assert residual is None or torch.equal(residual, total)
    assert_quantizes(got, normalised(total, weight, 0.01))
    assert_same_rows(got, octavo.rms_norm_quantize_int8(total.cpu(), weight.cpu(), **options))


@pytest.mark.parametrize("scale_dtype", FLOATS)
@pytest.mark.parametrize("width", [0, 128])
def test_a_scale_is_never_zero(device, scale_dtype, width):
    x = torch.zeros(2, width, device=device)
    got = octavo.quantize_int8(x, sums=True, scale_dtype=scale_dtype, floor=1e-35)
    assert (got.scales > 0).all()
    assert not got.codes.any()
    assert not got.sums.any()


@pytest.mark.parametrize("value", [math.nan, -math.inf, 1e9])
@pytest.mark.parametrize("width", [128, 131])
def test_a_fault_shows_in_its_own_rows_scale(device, value, width):
    x = torch.ones(2, width, device=device)
    x[1, 77] = value
    got = octavo.quantize_int8(x, scale_dtype=torch.float16)
    assert got.sums is None
    assert got.scales.isfinite().tolist() == [[True], [False]]
    assert got.codes[:, 77].tolist() == [127, 0]


@pytest.mark.parametrize("shape", [(0, 64), (64,), (2, 3, 64)])
def test_leading_axes(device, shape):
    x = torch.randn(shape, device=device)
    got = octavo.quantize_int8(x, sums=True)
    assert got.scales.shape == got.sums.shape == (*shape[:-1], 1)
    assert ((octavo.dequantize(got) - x).abs() <= 0.501 * got.scales).all()


def test_bad_input_is_named(device):
    x = torch.ones(2, 5, device=device)
    for complaint, call in {
        "x: expected bf16, fp16 or fp32, got Int": lambda: octavo.quantize_int8(x.int()),
        r"x.scales: expected shape \[2, 1\]": lambda: octavo.dequantize(
            octavo.Int8Rows(x.char(), x)
        ),
        "scale_dtype: expected bf16": lambda: octavo.quantize_int8(x, scale_dtype=torch.int8),
        "floor: expected a finite": lambda: octavo.quantize_int8(x, floor=0.0),
        "gate_up: expected an even width": lambda: octavo.silu_mul_quantize_int8(x),
        r"residual: .* overlaps x": lambda: octavo.rms_norm_quantize_int8(x, x[0], residual=x),
    }.items():
        with pytest.raises(ValueError, match=complaint):
            call()
