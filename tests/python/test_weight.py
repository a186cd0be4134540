"""`Weight` and `quantize_weight`."""

import pytest
import torch

import octavo
from formats import FORMATS, Data, over
from support import FLOATS, FP8, assert_same_bits, embed, expected_quantization, spread

over_blocks = over(FORMATS, lambda format: not format.is_packed)
FLOOR = 1e-10


def expected_weight(weight, format, block):
    """The codes and scales, by the definitions of the two quantisers."""
    if format.byte_type == FP8:
        want = expected_quantization(weight, block, floor=FLOOR)
        return want.codes, want.scales
    weight = weight.float()
    amax = torch.nn.functional.max_pool2d(weight.abs()[None], block, ceil_mode=True)[0]
    scales = amax.clamp_min(FLOOR) / torch.tensor(127.0, device=weight.device)
    return (weight / spread(scales, block, weight.shape)).round().to(torch.int8), scales


@over_blocks
@pytest.mark.parametrize("shape", [(200, 300), (3, 200, 300), (128, 256), (1, 1)], ids=str)
def test_quantizing_gives_the_defined_bits(device, format, shape):
    block = (format.block[0] or shape[-2], format.block[1] or shape[-1])
    for dtype in FLOATS:
        weight = torch.randn(shape, device=device).to(dtype)
        got = format.quantize(weight)
        assert (got.format, got.shape, got.block) == (format.family, shape, block)
        assert got.device == weight.device
        codes, scales = expected_weight(weight, format, block)
        assert_same_bits(got.scales, scales)
        assert_same_bits(got.codes, codes)


@over_blocks
@pytest.mark.parametrize("shape", [(0, 128), (8, 0), (0, 8, 128), (2, 0, 0)], ids=str)
def test_empty_weights(device, format, shape):
    weight = format.quantize(torch.ones(shape, device=device))
    assert weight.shape == octavo.dequantize(weight).shape == shape


@over_blocks
def test_dequantizing_is_code_times_scale(device, format):
    stack = format.quantize(torch.randn(2, 200, 300, device=device))
    for weight in (format.draw(200, 300, device, Data.RANDOM, torch.float32), stack):
        codes, scales, _ = format.parts(weight)
        for dtype in FLOATS:
            got = octavo.dequantize(weight, dtype)
            assert got.is_contiguous()
            assert_same_bits(got, (codes * scales).float().to(dtype))


@over_blocks
def test_a_view_gives_what_its_copy_does(device, format):
    view = torch.randn(300, 2, 136, device=device).permute(1, 2, 0)[..., 1:]
    got, want = format.quantize(view), format.quantize(view.contiguous())
    assert_same_bits(got.codes, want.codes)
    assert_same_bits(got.scales, want.scales)


@pytest.mark.parametrize("format", ["fp8", "int8"])
class TestEachFormat:
    @pytest.mark.parametrize(
        ("options", "block"),
        [({}, (1, 300)), ({"group_size": None}, (1, 300)), ({"group_size": 32}, (1, 32))],
    )
    def test_group_size(self, format, options, block):
        weight = octavo.quantize_weight(torch.ones(8, 300), format, symmetric=True, **options)
        assert weight.block == block

    def test_small_weights_keep_their_precision(self, device, format):
        weight = torch.randn(8, 128, device=device) * 1e-7
        weight[0] = 0
        error = octavo.dequantize(octavo.quantize_weight(weight, format)) - weight
        assert (error.norm(dim=1) <= 0.04 * weight.norm(dim=1)).all()

    @pytest.mark.parametrize("fault", [torch.nan, torch.inf])
    def test_a_fault_shows_in_its_own_scale(self, device, format, fault):
        weight = torch.ones(4, 256, device=device)
        weight[2, 130] = fault
        scales = octavo.quantize_weight(weight, format, group_size=128).scales
        assert (~scales.isfinite()).nonzero().tolist() == [[2, 1]]

    def test_one_scale_for_a_large_tensor(self, device, format):
        weight = torch.ones(600, 1024, device=device)
        weight[-1, -1] = -2
        quantized = octavo.quantize_weight(weight, format, group_size=(None, None))
        torch.testing.assert_close(octavo.dequantize(quantized), weight, rtol=0.01, atol=0)


@pytest.mark.parametrize("dtype", [*FLOATS, torch.float8_e8m0fnu])
def test_stored_scales_are_widened_exactly(device, dtype):
    codes = torch.ones(2, 64, device=device).to(FP8)
    scales = torch.tensor([[2.0**-14, 1], [4, 2.0**15]], device=device)
    assert_same_bits(octavo.Weight("fp8", codes, scales.to(dtype), 32).scales, scales)


def test_codes_that_a_kernel_can_read_are_not_copied(device):
    codes = embed(torch.ones(8, 300, dtype=torch.int8, device=device), offset=16, gap=4)
    assert octavo.Weight("int8", codes, torch.ones(8, 1, device=device)).codes is codes


@pytest.mark.gpu
@over_blocks
def test_moving_to_a_gpu_keeps_the_values_and_aligns_the_rows(format):
    weight = format.quantize(torch.randn(2, 9, 301))
    moved = weight.to("cuda")
    assert moved.codes.stride() == (9 * 304, 304, 1)
    assert_same_bits(octavo.dequantize(moved.to("cpu")), octavo.dequantize(weight))


CODES, SCALES = torch.ones(8, 64, dtype=torch.int8), torch.ones(8, 1)
WEIGHT_FAULTS = {
    r"format: expected 'fp8' or 'int8' or 'int4' or 'mxfp4' or 'nvfp4', got 'int3'": {
        "format": "int3"
    },
    r"codes: expected torch.float8_e4m3fn, got torch.int8": {"format": "fp8"},
    r"codes: expected a tensor, got list": {"codes": [1]},
    r"codes: expected shape \[N, K\] or \[E, N, K\], got \[64\]": {"codes": CODES[0]},
    r"scales: expected a tensor, got float": {"scales": 1.0},
    r"scales: expected shape \[8, 2\], got \[8, 1\]": {"block": 32},
    r"scales: expected .* got torch.float64": {"scales": SCALES.double()},
    r"block: expected positive sizes, got 0": {"block": 0},
}
QUANTIZE_FAULTS = {
    r"weight: expected a tensor, got list": {"weight": [1.0]},
    r"weight: expected .* got torch.int8": {"weight": CODES},
    r"weight: expected shape \[N, K\] or \[E, N, K\], got \[1\]": {"weight": SCALES[0]},
    r"format: expected 'fp8' or 'int8' or .*, got 'FP8'": {"format": "FP8"},
    r"group_size: expected positive sizes, got -1": {"group_size": -1},
    r"group_size: expected integers or None, got str": {"group_size": "128"},
    r"group_size: expected a width or \(rows, cols\)": {"group_size": (1, 2, 3)},
    r"symmetric: expected True for int8, got False": {"symmetric": False},
}


@pytest.mark.parametrize("message", WEIGHT_FAULTS)
def test_a_weight_names_bad_input(message):
    good = {"format": "int8", "codes": CODES, "scales": SCALES}
    with pytest.raises((TypeError, ValueError), match=message):
        octavo.Weight(**good | WEIGHT_FAULTS[message])


@pytest.mark.parametrize("message", QUANTIZE_FAULTS)
def test_quantizing_names_bad_input(message):
    with pytest.raises((TypeError, ValueError), match=message):
        octavo.quantize_weight(**{"weight": SCALES, "format": "int8"} | QUANTIZE_FAULTS[message])


def test_a_weight_is_not_cast_and_a_stack_is_not_a_layer():
    stack = octavo.quantize_weight(torch.ones(2, 8, 64), "int8")
    with pytest.raises(TypeError):
        stack.to(torch.float16)
    with pytest.raises(ValueError, match=r"weight: expected 2 axes, got shape \[2, 8, 64\]"):
        octavo.linear(torch.ones(4, 64), stack)
