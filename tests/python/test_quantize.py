import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import octavo
from support import FLOATS, FP8, assert_same_bits, embed, expected_quantization, spread, transposed


def wide_range(shape, dtype, device):
    """Rows of very different magnitudes, so that a scale in the wrong place shows."""
    x = torch.randn(shape) * torch.exp2(torch.randint(-16, 10, (*shape[:-1], 1)).float())
    return x.to(dtype).to(device)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("scale_format", ["fp32", "ue8m0"])
@pytest.mark.parametrize(
    ("shape", "block"),
    [
        ((17, 128), (1, 128)),
        ((40, 448), (1, 32)),
        ((40, 448), (1, 64)),
        ((40, 448), (1, 256)),
        ((9, 960), (1, 96)),
        ((5, 1032), (1, 512)),
        ((5, 72), (1, 8)),
        ((3, 1368), (1, 1368)),
        ((2, 7168), (1, 7168)),
        ((2, 40001), (1, 40001)),
        ((7, 301), (1, 128)),
        ((6, 10), (1, 1)),
        ((300, 520), (128, 128)),
        ((70, 90), (32, 7)),
        ((70, 88), (70, 88)),
        ((2, 9, 512), (1, 128)),
        ((3, 192, 256), (128, 128)),
        ((2, 256, 136), (128, 128)),
    ],
)
def test_gives_the_formulas_bits(device, shape, block, scale_format, dtype):
    x = wide_range(shape, dtype, device)
    got = octavo.quantize(x, block, scale_format=scale_format)
    assert got.block == block
    assert_same_bits(got, expected_quantization(x.cpu(), block, ue8m0=scale_format == "ue8m0"))


@given(
    rows=st.integers(1, 40),
    cols=st.integers(1, 300),
    block=st.tuples(st.sampled_from([1, 1, 3, 32]), st.integers(1, 140)),
    layout=st.fixed_dictionaries(
        {"offset": st.integers(0, 9), "gap": st.integers(0, 9), "step": st.integers(1, 2)}
    ),
    dtype=st.sampled_from(FLOATS),
)
def test_any_view_and_block(device, rows, cols, block, layout, dtype):
    x = wide_range((rows, cols), dtype, device)
    want = expected_quantization(x.cpu(), block)
    assert_same_bits(octavo.quantize(embed(x, **layout), block), want)
    assert_same_bits(octavo.quantize(transposed(x), block), want)


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.transpose(0, 1),
        lambda x: x[:, 1:3],
        lambda x: x[:, 2:3],
        lambda x: x[1:2, :, 128:],
        lambda x: x[:, :1].expand(-1, 3, -1),
    ],
)
def test_leading_axes_with_any_strides(device, view):
    x = view(wide_range((3, 5, 256), torch.bfloat16, device))
    assert_same_bits(octavo.quantize(x), expected_quantization(x.cpu(), (1, 128)))


def test_none_stands_for_a_whole_axis(device):
    x = wide_range((6, 200), torch.bfloat16, device)
    assert octavo.quantize(x, None).block == (1, 200)
    assert octavo.quantize(x, (None, None)).scales.shape == (1, 1)
    assert_same_bits(octavo.quantize(x[0], None).codes, octavo.quantize(x, None).codes[0])


@pytest.mark.parametrize(
    ("shape", "strides"), [((5, 300), (1, 8)), ((8, 384), (1, 8)), ((3, 3, 384), (3, 1, 12))]
)
def test_column_major_scales_pad_the_rows_to_four(device, shape, strides):
    x = wide_range(shape, torch.bfloat16, device)
    got = octavo.quantize(x, scale_layout="column_major")
    assert got.scales.stride() == strides
    assert_same_bits(got, octavo.quantize(x))


@pytest.mark.parametrize("floor", [1e-4, 1e-10, 1e-35])
def test_zeros_keep_their_sign_and_get_a_finite_scale(device, floor):
    x = torch.tensor([[0.0, -0.0] * 64], dtype=torch.bfloat16, device=device)
    got = octavo.quantize(x, floor=floor)
    assert got.codes.view(torch.uint8).tolist() == [[0x00, 0x80] * 64]
    assert got.scales.item() == (torch.tensor(floor) * torch.tensor(1 / 448)).item()


def test_divides_rather_than_multiplying_by_a_reciprocal(device):
    x = torch.zeros(1, 128, dtype=torch.bfloat16, device=device)
    x[0, :2] = torch.tensor([3.25, 1.21875])
    assert octavo.quantize(x).codes[0, 1].item() == 160


@pytest.mark.parametrize("poison", [math.nan, -math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("scale_format", ["fp32", "ue8m0"])
@pytest.mark.parametrize("block", [(1, 128), (1, 100), (2, 128)])
def test_a_non_finite_value_marks_only_its_block(device, block, scale_format, poison):
    x = wide_range((4, 384), torch.bfloat16, device)
    clean = octavo.quantize(x, block, scale_format=scale_format)
    x[2, 130] = poison
    got = octavo.quantize(x, block, scale_format=scale_format)

    finite = got.scales.isfinite()
    assert (~finite).nonzero().tolist() == [[2 // block[0], 1]]
    assert torch.equal(got.scales[finite], clean.scales[finite])
    others = spread(finite, block, x.shape)
    assert torch.equal(got.codes.view(torch.uint8)[others], clean.codes.view(torch.uint8)[others])
    assert_same_bits(got, octavo.quantize(x.cpu(), block, scale_format=scale_format))


@pytest.mark.parametrize("floor", [1e-4, 1e-35])
@pytest.mark.parametrize("repeats", [1, 32])
@pytest.mark.parametrize(
    ("row", "dtype"),
    [
        ([0, 0, 0.1, 0.1], torch.float16),
        ([1e-30, -3e-30, 0, 1e-38], torch.bfloat16),
        ([1e-30, -3e-30, 1e-45, -1e-45], torch.float32),
        ([torch.finfo(torch.bfloat16).max, -1e36, 1, 0], torch.bfloat16),
        ([torch.finfo(torch.float32).max, -1e36, -1e-20, 0], torch.float32),
    ],
)
def test_extreme_magnitudes(device, row, dtype, repeats, floor):
    x = torch.tensor([row * repeats], dtype=dtype)
    got = octavo.quantize(x.to(device), floor=floor)
    assert not got.codes.float().isnan().any()
    assert_same_bits(got, expected_quantization(x, (1, 128), floor=floor))


def every_finite(dtype, device):
    bits = torch.arange(-(2**15), 2**15, device=device).to(torch.int16).view(dtype)
    return bits[bits.isfinite()]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_converts_every_value_in_range(device, dtype):
    x = every_finite(dtype, device)
    x = x[x.abs() <= 448]
    blocks = torch.full((len(x), 8), 448, dtype=dtype, device=device)
    blocks[:, 0] = x
    got = octavo.quantize(blocks, scale_format="ue8m0")
    assert (got.scales == 1).all()
    assert_same_bits(got.codes[:, 0], x.cpu().float().to(FP8))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_fast_division_is_exact_for_every_value_and_amax(dtype):
    x = every_finite(dtype, "cuda")
    x = torch.nn.functional.pad(x, (0, -len(x) % 127)).view(1, -1, 127)
    for amax in every_finite(dtype, "cuda").abs().unique().view(-1, 1, 1).split(1024):
        inside = torch.where(x.abs() <= amax, x, 0)
        blocks = torch.cat([inside, amax.expand(-1, x.shape[1], 1)], 2).flatten(0, 1)
        assert_same_bits(octavo.quantize(blocks), expected_quantization(blocks, (1, 128)))


@pytest.mark.parametrize(("shape", "scales"), [((0, 128), (0, 1)), ((4, 0), (4, 0))])
@pytest.mark.parametrize("block", [128, None])
def test_empty_inputs_give_empty_results(device, shape, scales, block):
    got = octavo.quantize(torch.empty(shape, device=device), block)
    assert (got.shape, got.scales.shape) == (shape, scales)
    assert octavo.dequantize(got).shape == shape


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("shape", "block"), [((9, 700), (1, 128)), ((70, 90), (32, 7)), ((3, 192, 40), (128, 16))]
)
def test_dequantize_is_code_times_scale(device, shape, block, dtype):
    x = octavo.quantize(wide_range(shape, torch.float32, device), block)
    want = (x.codes.float() * spread(x.scales, block, shape)).to(dtype)
    assert_same_bits(octavo.dequantize(x, dtype), want)
    strided = octavo.QuantizedTensor(transposed(x.codes), transposed(x.scales), block)
    assert_same_bits(octavo.dequantize(strided, dtype), want)


def test_dequantize_decodes_every_code(device):
    codes = torch.arange(256, dtype=torch.uint8).view(FP8)
    x = octavo.QuantizedTensor(codes, torch.ones(1), None).to(device)
    got = octavo.dequantize(x).cpu()
    torch.testing.assert_close(got, codes.float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [5, 700])  # Many rows get fewer threads each.
@pytest.mark.parametrize("cols", [528, 4096, 14336, 32784])  # Registers cannot hold the last.
@pytest.mark.parametrize("dtype", FLOATS)
def test_whole_rows_have_the_cpus_bits(rows, cols, dtype):
    x = torch.randn(rows, cols, device="cuda").to(dtype)
    x[range(rows), torch.linspace(0, cols - 1, rows).long()] = -9
    x[1] *= 2**-70  # Its scale needs true division.
    x[2, -1] = math.nan
    for quantize in (lambda x, **floor: octavo.quantize(x, None, **floor), octavo.quantize_int8):
        got, want = quantize(x, floor=1e-35), quantize(x.cpu(), floor=1e-35)
        assert_same_bits(got.scales, want.scales)
        assert_same_bits(got.codes, want.codes)
