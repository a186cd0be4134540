"""Packing, checking and making 4-bit weights."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import octavo
from formats import plain_int4
from support import FLOATS, assert_same_bits


def test_the_bytes_follow_the_formats_formula(device):
    codes, zero_points, scales, steps = plain = plain_int4(96, 384, device)
    weight = octavo.pack_int4(*plain)
    n, k = torch.arange(96, device=device)[:, None], torch.arange(384, device=device)
    lane = n % 8 * 4 + k % 16 // 4
    byte = (n // 32 * 12 + k // 32) * 512 + lane * 16 + k % 32 // 16 * 8 + n % 16 // 8 * 4 + k % 4
    stored = weight.packed.flatten().int()[byte] >> n % 32 // 16 * 4 & 15
    assert torch.equal(stored, codes.int())
    column = (n // 32 * 32 + n % 8 * 4 + n % 32 // 8)[:, 0]
    assert torch.equal(weight.group_scales[:, column].T.long(), steps)
    assert torch.equal(weight.group_zeros[:, column].T.long(), -zero_points * steps)
    assert torch.equal(weight.scales, scales)


@given(n=st.integers(0, 70), k=st.integers(0, 300), per_channel=st.booleans())
def test_unpacking_undoes_packing(device, n, k, per_channel):
    plain = plain_int4(n, k, device, per_channel=per_channel)
    weight = octavo.pack_int4(*plain)
    assert weight.shape == (n, k)
    unpacked = octavo.unpack_int4(weight)
    for got, want in zip(unpacked, plain, strict=True):
        assert got is want or torch.allclose(got.double(), want.double(), rtol=2**-11, atol=0)
    assert_same_bits(octavo.dequantize(octavo.pack_int4(*unpacked)), octavo.dequantize(weight))


def test_a_weight_that_overflows_int8_is_refused(device):
    codes, steps = torch.zeros(40, 256, device=device), torch.full((40, 2), 9, device=device)
    plain = (codes, 0 * steps, torch.ones(40, device=device), steps)
    valid = octavo.pack_int4(*plain)
    codes[35, 200] = 15
    with pytest.raises(ValueError, match=r"from -128 to 127, got 135 at \[35, 200\]"):
        octavo.pack_int4(*plain)
    with pytest.raises(ValueError, match=r"got 135 at \[0, 0\]"):
        octavo.Int4Weight(**vars(valid) | {"packed": valid.packed | -1})


PACKING_FAULTS = {
    "codes: expected integers from 0 to 15, got 1 to 16": lambda p: {0: p[0] + 1},
    "codes: expected integers": lambda p: {0: p[0] / 2},
    r"codes: expected shape \[N, K\] with K under 131072": lambda p: {
        0: p[0][:, :1].expand(-1, 2**17)
    },
    r"zero_points: expected shape \[40, 2\] on cpu, got \[40, 1\]": lambda p: {1: p[1][:, :1]},
    r"zero_points: expected shape \[40\]": lambda p: {3: None},
    r"zero_points \* group_scales: expected integers from -127 to 128": lambda p: {1: p[1] + 99},
    r"zero_points \* group_scales: expected integers": lambda p: {1: p[1] + 0.01},
    r"zero_points \* scales: expected finite": lambda p: {1: p[2] * 0 + 8, 2: p[2] + 1e4, 3: None},
    r"scales: expected shape \[40\]": lambda p: {2: p[2][1:]},
    r"scales: expected bf16, fp16 or fp32, got Double": lambda p: {2: p[2].double()},
    "group_scales: expected integers from -128 to 127": lambda p: {3: p[3] + 127},
}


@pytest.mark.parametrize("complaint", PACKING_FAULTS)
def test_packing_names_bad_input(complaint):
    plain = dict(enumerate(plain_int4(40, 200, "cpu")))
    with pytest.raises(ValueError, match=complaint):
        octavo.pack_int4(*(plain | PACKING_FAULTS[complaint](plain)).values())


def test_loading_names_bad_input():
    good = vars(octavo.quantize_int4(torch.randn(64, 256)))
    for complaint, change in {
        r"group_zeros: expected shape \[2, 64\], got \[1, 64\]": {
            "group_zeros": good["group_zeros"][:1]
        },
        r"packed: expected shape \[64, 128\], got \[64, 120\]": {"packed": good["packed"][:, :120]},
        "weight: .* got group_scales and group_zeros and zeros": {"zeros": good["scales"]},
        "weight: .* got group_zeros$": {"group_scales": None},
        r"shape: expected \(N, K\)": {"shape": (64,)},
        r"shape: .* got \(64.0, 256\)": {"shape": (64.0, 256)},
    }.items():
        with pytest.raises(ValueError, match=complaint):
            octavo.Int4Weight(**good | change)


def test_plain_rounding_follows_its_definition(device):
    weight = torch.randn(64, 256, device=device)
    got = octavo.unpack_int4(octavo.quantize_int4(weight, search=False))
    scales = (weight.abs().amax(1) / 119).half()
    groups = (weight / scales[:, None]).round().view(64, 2, 128)
    low, high = groups.amin(2).clamp(max=0), groups.amax(2).clamp(min=0)
    steps = ((high - low).double() / 15 - 1e-9).ceil().clamp(min=1)
    zero_points = (-low / steps).round()
    codes = ((groups / steps[..., None]).round() + zero_points[..., None]).clamp(0, 15).flatten(1)
    for part, want in zip(got, (codes, zero_points, scales, steps), strict=True):
        assert torch.equal(part.double(), want.double())


@pytest.mark.parametrize(("group_size", "gain"), [(128, 0.97), (None, 0.8)])
def test_the_search_beats_plain_rounding(device, group_size, gain):
    weight = torch.distributions.Laplace(0.0, 1.0).sample((64, 2048)).to(device)
    searched, plain = (
        (octavo.dequantize(octavo.quantize_int4(weight, group_size, search=search)) - weight).norm(
            dim=1
        )
        for search in (True, False)
    )
    assert (searched <= 1.001 * plain).all()
    assert searched.norm() < gain * plain.norm()


@pytest.mark.parametrize("group_size", [128, None])
@pytest.mark.parametrize("search", [False, True])
@pytest.mark.parametrize("dtype", FLOATS)
def test_constant_and_empty_groups(device, group_size, search, dtype):
    levels = torch.tensor([0, 3, -3, 1e-30, 1e-6, -6e4], device=device).to(dtype)
    weight = levels[:, None].repeat(1, 200)
    got = octavo.dequantize(octavo.quantize_int4(weight, group_size, search=search))
    torch.testing.assert_close(got, weight.float(), rtol=0.01, atol=1e-7)
    assert (got[0] == 0).all()


@pytest.mark.parametrize("group_size", [128, None])
@pytest.mark.parametrize("shape", [(0, 128), (5, 0), (1, 1), (2081, 4099)])
def test_any_size(device, shape, group_size):
    weight = torch.randn(shape, device=device)
    got = octavo.dequantize(octavo.quantize_int4(weight, group_size, search=False))
    assert got.shape == shape
    assert (got - weight).norm() <= 0.2 * weight.norm()


@pytest.mark.parametrize("group_size", [128, None])
@pytest.mark.parametrize("value", [math.nan, math.inf, -1e9])
def test_a_weight_with_no_scale_is_refused(device, value, group_size):
    weight = torch.randn(8, 128, device=device)
    weight[5, 7] = value
    with pytest.raises(ValueError, match=r"weight: expected finite values .* channel 5"):
        octavo.quantize_int4(weight, group_size)


def test_quantizing_names_bad_input():
    for complaint, arguments in {
        "group_size: expected 128 or None, got 64": (torch.ones(2, 2), 64),
        r"weight: expected shape \[N, K\]": (torch.ones(2),),
        "K under 131072": (torch.ones(1, 131072),),
        "weight: expected torch.bfloat16 or": (torch.ones(2, 2).int(),),
    }.items():
        with pytest.raises(ValueError, match=complaint):
            octavo.quantize_int4(*arguments)


def test_moving_keeps_the_values(device):
    weight = octavo.quantize_int4(torch.nn.Parameter(torch.randn(33, 130)))
    assert not weight.scales.requires_grad
    assert_same_bits(octavo.dequantize(weight.to(device)), octavo.dequantize(weight))
    assert octavo.linear(torch.empty(3, 130, device="meta"), weight.to("meta")).shape == (3, 33)
