"""Making INT4, MXFP4 and NVFP4 weights, and getting back what they were made from."""

import copy
import io
import pickle

import pytest
import torch

import octavo
from formats import FOUR_BIT, Data, over
from octavo._four_bit import stored
from support import (
    E2M1,
    FLOATS,
    FP8,
    assert_same_bits,
    four_bit_values,
    nibbles,
    stored_parts,
    values,
)

each_format = pytest.mark.parametrize("format", ["int4", "mxfp4", "nvfp4"])


def assert_holds(weight, parts):
    for name, got in stored_parts(weight).items():
        if isinstance(got, torch.Tensor):
            assert (got.dtype, got.shape) == (parts[name].dtype, parts[name].shape), name
            assert torch.equal(stored.as_bits(got).cpu(), stored.as_bits(parts[name]).cpu()), name
        else:
            assert got == parts[name], name


@over(FOUR_BIT)
def test_the_stored_form_comes_back_and_gives_the_values(device, format):
    for shape in [(41, 301), (3, 17, 528), (1, 1), (0, 128), (8, 0), (0, 8, 128)]:
        parts = format.draw_parts(shape, device, Data.RANDOM)
        weight = octavo.Weight(**parts)
        assert_holds(weight, parts)
        for dtype in FLOATS:
            want = four_bit_values(**parts).float().to(dtype)
            assert_same_bits(octavo.dequantize(weight, dtype), want)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_scales_of_every_size_come_back(device, dtype):
    """Repacking multiplies each channel's by a power of two."""
    bits = torch.randint(256, (64, 64 * dtype.itemsize), dtype=torch.uint8, device=device)
    scales = bits.view(dtype).nan_to_num(0, torch.inf, -torch.inf)
    scales[:32] = scales[:32].flatten().abs().sort()[0].view(32, 64)
    codes = torch.zeros(64, 64 * 16, dtype=torch.uint8, device=device)
    assert_same_bits(octavo.Weight("int4", codes, scales, 32).scales, scales)


@over(FOUR_BIT)
def test_copies_and_files_hold_the_stored_form(device, format):
    parts = format.draw_parts((2, 24, 257), "cpu", Data.RANDOM)
    parts["g_idx"] = torch.rand(2, 257).argsort().int() // parts["block"][1]
    weight, file = octavo.Weight(**parts).to(device), io.BytesIO()
    assert weight.device.type == device
    torch.save(weight, file)
    with torch.serialization.safe_globals([octavo.Weight]):
        loaded = torch.load(io.BytesIO(file.getvalue()), map_location="cpu")
    for each in (loaded, copy.deepcopy(weight), pickle.loads(pickle.dumps(weight))):
        assert_holds(each, parts)
    assert parts["codes"].numpy().tobytes() in file.getvalue()
    assert weight.repacked.records.cpu().flatten()[:64].numpy().tobytes() not in file.getvalue()


@over(FOUR_BIT)
def test_a_weight_shares_nothing_with_its_arguments(format):
    parts = format.draw_parts((8, 256), "cpu")
    parts["g_idx"] = torch.randperm(256) // parts["block"][1]
    weight, want = octavo.Weight(**parts), copy.deepcopy(parts)
    for each in (*parts.values(), *stored_parts(weight).values()):
        if isinstance(each, torch.Tensor):
            stored.as_bits(each).fill_(0)
    assert_holds(weight, want)


def test_bytes_may_come_in_either_type():
    codes, scales = torch.full((2, 16), -1, dtype=torch.int8), torch.tensor([[0.5], [4.0]])
    typed = {"mxfp4": scales.to(torch.float8_e8m0fnu), "nvfp4": scales.expand(2, 2).to(FP8)}
    for format, each in typed.items():
        for given in (each, each.view(torch.uint8)):
            one = 1 if format == "nvfp4" else None
            weight = octavo.Weight(format, codes, given, global_scale=one)
            assert torch.equal(octavo.dequantize(weight), -6 * scales.expand(2, 32))


@pytest.mark.parametrize("shape", [(), (1,), (3,), (3, 1), (1, 3), (3, 3), (3, 3, 1)], ids=str)
def test_a_global_scale_is_for_all_or_each_expert_or_each_channel(device, shape):
    parts = FOUR_BIT[-1].draw_parts((3, 3, 32), device)
    parts["global_scale"] = (2 ** torch.randint(4, shape, device=device)).float()
    weight, counts = octavo.Weight(**parts), torch.tensor([32] * 3, device=device)
    assert_holds(weight, parts)
    identity = torch.eye(32, device=device).expand(3, -1, -1)
    got = octavo.grouped_matmul(identity, weight, counts=counts)
    assert torch.equal(got.mT.double(), four_bit_values(**parts))


@pytest.mark.parametrize(
    ("exponents", "last_codes", "is_close"),
    [
        ([127, 120, 127, 116], 1, True),
        ([127, 120, 127, 115], 1, False),
        ([127, 120, 127, 0], 0, True),
        ([127, 120, 127, 0], 8, True),  # Minus zero.
        ([127, 120, 127, 127, 20], 1, True),  # It starts the next 128 values.
    ],
)
def test_mxfp4_knows_whether_its_scales_are_close(exponents, last_codes, is_close):
    codes = torch.ones(2, 3, 32 * len(exponents))
    scales = torch.full((2, 3, len(exponents)), 127, dtype=torch.uint8)
    codes[1, 2, -32:], scales[1, 2] = last_codes, torch.tensor(exponents)
    layout = octavo.Weight("mxfp4", nibbles(codes), scales).repacked.layout
    assert layout.native_format == torch.ops.octavo.four_bit_format(torch.uint8, False, is_close)


@pytest.mark.parametrize("format", FOUR_BIT[::6], ids=lambda each: each.name)
def test_a_weight_on_the_meta_device_has_its_shapes(format):
    parts = format.draw_parts((2, 24, 200), "meta")
    parts["g_idx"] = torch.empty(200, dtype=torch.int32, device="meta")
    for weight in (octavo.Weight(**parts), format.quantize(torch.ones(2, 24, 200, device="meta"))):
        assert weight.scales.shape == parts["scales"].shape
        assert octavo.dequantize(weight).shape == (2, 24, 200)
    odd = octavo.quantize_weight(torch.ones(8, 200, device="meta"), "int4", group_size=24)
    assert odd.scales.shape == (8, 9)


@pytest.mark.parametrize(
    ("format", "options", "block", "error"),
    [
        ("int4", {}, 32, 0.082),
        ("int4", {"symmetric": True}, 32, 0.087),
        ("int4", {"group_size": 128}, 128, 0.102),
        ("int4", {"group_size": None}, 1001, 0.13),
        ("int4", {"group_size": 24}, 24, 0.078),
        ("mxfp4", {}, 32, 0.12),
        ("nvfp4", {}, 16, 0.097),
    ],
)
def test_quantizing_normal_weights_of_any_size(device, format, options, block, error):
    for dtype, size in [(torch.bfloat16, 1e30), (torch.float16, 0.02), (torch.float32, 1e-30)]:
        weight = (torch.randn(2, 40, 1001, device=device) * size).to(dtype)
        weight[1] /= 8
        got = octavo.quantize_weight(weight, format, **options)
        assert (got.format, got.shape, got.block) == (format, weight.shape, (1, block))
        assert (got.zeros is None) == (format != "int4" or "symmetric" in options)
        errors = (values(got) - weight).norm(dim=(1, 2)) / weight.double().norm(dim=(1, 2))
        assert errors.max() < error


@over(FOUR_BIT)
def test_zeros_stay_zero(device, format):
    weight = torch.rand(2, 3, 300, device=device) + 1
    weight[0], weight[1, 0], weight[..., ::7] = 0, 0, 0
    got = octavo.dequantize(format.quantize(weight))
    assert torch.equal(got == 0, weight == 0)


@each_format
def test_bands_and_strides_change_nothing(format, monkeypatch):
    view = torch.randn(100, 2, 9).permute(1, 2, 0)
    want = octavo.quantize_weight(view.contiguous(), format)
    whole = octavo.dequantize(want)
    monkeypatch.setattr(stored, "BAND_VALUES", 200)
    assert_holds(octavo.quantize_weight(view, format), stored_parts(want))
    assert_same_bits(octavo.dequantize(want), whole)


def test_e2m1_rounds_to_the_nearest_and_ties_to_even(device):
    grid = torch.arange(-48, 49, device=device) / 8
    weight = torch.nn.functional.pad(grid[:, None], (0, 31), value=6)
    levels = torch.tensor(E2M1, device=device)
    distances = (grid[:, None] - levels).abs() + torch.arange(16, device=device) % 2 / 64
    got = octavo.dequantize(octavo.quantize_weight(weight, "mxfp4"))
    assert torch.equal(got[:, 0], levels[distances.argmin(1)])


def test_mxfp4s_largest_value_never_saturates(device):
    largest = torch.tensor([5.5, 6, 6.5, 3, 3.25, 0], device=device)
    weight = octavo.quantize_weight(largest[:, None].expand(-1, 32), "mxfp4")
    assert weight.scales.flatten().tolist() == [127, 127, 128, 126, 127, 0]
    assert octavo.dequantize(weight)[:, 0].tolist() == [6, 6, 6, 3, 3, 0]


def test_nvfp4_has_a_global_scale_for_each_matrix(device):
    weight = torch.ones(2, 4, 32, device=device)
    weight[:, 3, 5] = torch.tensor([-2688.0, 5376.0])
    got = octavo.quantize_weight(weight, "nvfp4")
    torch.testing.assert_close(got.global_scale.cpu(), torch.tensor([1.0, 2.0]))
    assert got.scales.float()[:, 3, 0].tolist() == [448, 448]


def _bytes(value, *shape):
    return torch.full(shape, value, dtype=torch.uint8)


CODES, SCALES, G_IDX = _bytes(0, 8, 32), torch.ones(8, 2), torch.arange(64) % 2
MXFP4 = {"format": "mxfp4", "scales": _bytes(127, 8, 2)}
NVFP4 = {"format": "nvfp4", "scales": _bytes(56, 8, 4), "block": None, "global_scale": 1.0}
WEIGHT_FAULTS = {
    r"codes: expected torch.uint8 or torch.int8, got torch.int32": {"codes": CODES.int()},
    r"codes: expected shape \[N, K\] or \[E, N, K\], got \[32\]": {"codes": CODES[0]},
    r"shape: expected \(8, 64\) or \(8, 63\) to match codes, got \(8, 62\)": {"shape": (8, 62)},
    r"shape: expected .* got 63": {"shape": 63},
    r"scales: expected shape \[8, 4\], got \[8, 2\]": {"block": 16},
    r"scales: expected torch.bfloat16 or .* got torch.uint8": {"scales": MXFP4["scales"]},
    r"scales: expected torch.uint8 or .* got torch.float32": {"format": "mxfp4"},
    r"scales: expected a tensor on cpu like codes": {"scales": SCALES.to("meta")},
    r"scales: expected .* NaN .* got 255 at \[0, 0\]": MXFP4 | {"scales": _bytes(255, 8, 2)},
    r"scales: expected .* NaN .* got 127 at": NVFP4 | {"scales": _bytes(127, 8, 4)},
    r"scales: expected .* negative, got 184 at": NVFP4 | {"scales": (-torch.ones(8, 4)).to(FP8)},
    r"block: expected 32 for mxfp4, got 16": MXFP4 | {"block": 16},
    r"block: expected groups within one channel for int4": {"block": (2, 32)},
    r"block: expected positive sizes, got -1": {"block": -1},
    r"zeros: expected a tensor, got int": {"zeros": 8},
    r"zeros: expected shape \[8, 2\], got \[1, 2\]": {"zeros": _bytes(8, 1, 2)},
    r"zeros: expected torch.uint8 or torch.int8, got torch.float32": {"zeros": SCALES},
    r"zeros: expected values from 0 to 15, got 16": {"zeros": _bytes(16, 8, 2)},
    r"zeros: expected values from 0 to 15, got -1": {"zeros": -SCALES.char()},
    r"zeros: expected None for mxfp4": MXFP4 | {"zeros": _bytes(8, 8, 2)},
    r"global_scale: expected None for int4": {"global_scale": 1.0},
    r"global_scale: expected one for nvfp4, got None": NVFP4 | {"global_scale": None},
    r"global_scale: expected .* got shape \[8, 2\]": NVFP4 | {"global_scale": SCALES},
    r"global_scale: expected .* got torch.int64": NVFP4 | {"global_scale": torch.tensor(1)},
    r"g_idx: expected shape \[64\], got \[63\]": {"g_idx": G_IDX[1:]},
    r"g_idx: expected shape \[64\], got \[1, 64\]": {"g_idx": G_IDX[None]},
    r"g_idx: expected torch.int32 or torch.int64": {"g_idx": G_IDX.float()},
    r"g_idx: expected one of the 2 groups of scales, got 2 at \[1\]": {"g_idx": G_IDX * 2},
    r"g_idx: expected one of the 2 groups of scales, got -1 at \[0\]": {"g_idx": G_IDX - 1},
    r"g_idx: expected None for int8": {"format": "int8", "codes": CODES.char(), "g_idx": G_IDX},
}
QUANTIZE_FAULTS = {
    r"group_size: expected 16 for nvfp4, got 32": {"format": "nvfp4", "group_size": 32},
    r"group_size: expected groups within one channel": {"group_size": (None, None)},
    r"symmetric: expected True for mxfp4, got False": {"format": "mxfp4", "symmetric": False},
    r"symmetric: expected True or False for int4, got 'no'": {"symmetric": "no"},
    r"weight: expected finite values for int4, got inf": {"weight": -SCALES / 0},
    r"weight: expected finite values for int4, got nan": {"weight": SCALES * torch.nan},
}


@pytest.mark.parametrize("message", WEIGHT_FAULTS)
def test_a_weight_names_bad_input(message):
    good = {"format": "int4", "codes": CODES, "scales": SCALES, "block": 32}
    with pytest.raises((TypeError, ValueError), match=message):
        octavo.Weight(**good | WEIGHT_FAULTS[message])


@pytest.mark.parametrize("message", QUANTIZE_FAULTS)
def test_quantizing_names_bad_input(message):
    with pytest.raises(ValueError, match=message):
        octavo.quantize_weight(**{"weight": SCALES, "format": "int4"} | QUANTIZE_FAULTS[message])


@pytest.mark.parametrize("group_size", [32, 24], ids=["in order", "gathered"])
def test_products_name_bad_input(device, group_size):
    x, offsets = torch.ones(8, 64, device=device), torch.tensor([8], device=device)
    matrix, stack = (octavo.quantize_weight(w, "int4", group_size=group_size) for w in (x, x[None]))
    for message, call in {
        r"weight: expected 2 axes": lambda: octavo.linear(x, stack),
        r"b: expected 3 axes": lambda: octavo.grouped_matmul(x, matrix, offsets=offsets),
        r"expected (shape \[N, 128\]|64 columns)": lambda: octavo.linear(x.view(4, -1), matrix),
        r"weight.*: expected a tensor on c": lambda: octavo.linear(x, matrix.to("meta")),
        r"a.block: expected a width of 64": lambda: octavo.matmul(octavo.quantize(x, 32), matrix),
        r"a: expected a QuantizedTensor": lambda: octavo.matmul(octavo.quantize_int8(x), matrix),
    }.items():
        with pytest.raises((TypeError, ValueError), match=message):
            call()
