"""Runs every GPU kernel through each of its branches. `make sanitize-gpu` runs this file."""

import itertools
import re

import pytest
import torch

import octavo
from experts import LAYOUTS, Grouped, Layer
from four_bit import Product
from octavo._plans import all_plans
from support import (
    FLOATS,
    assert_exact,
    assert_same_bits,
    integer_bias,
    operands,
    product,
    with_aligned_scales,
)

BLOCKS = [(128, 128), (1, 128), (64, 64), (32, 32)]


def distinct_plans(a, b, max_sms):
    """An sm80 kernel has too many plans to sanitise, so it runs its extremes."""
    plans = all_plans(a, b, max_sms=max_sms)
    if not plans[0].description.startswith("sm80"):
        return plans
    extremes = []
    for _, same_tile in itertools.groupby(plans, lambda plan: plan.description.split()[2]):
        each = list(same_tile)
        deepest = max(reversed(each), key=lambda plan: re.findall(r"stages=(\d)", plan.description))
        extremes += dict.fromkeys([each[0], deepest, each[-1]])
    return extremes


def assert_every_plan_gives(want, a, b, bias, max_sms):
    blank = torch.full_like(want, torch.nan)
    for plan in distinct_plans(a, b, max_sms):
        for constant in {False, plan.description.startswith("sm90")}:
            got = plan.run(a, b, blank.cuda(), bias, constant_weights=constant)
            assert torch.equal(got.cpu(), want), (plan.description, constant)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("shape", "block"),
    [
        ((17, 328), 128),
        ((9, 960), 96),
        ((3, 1368), None),
        ((5, 301), 128),
        ((130, 136), (128, 128)),
    ],
)
def test_quantizers(shape, block, dtype):
    x = torch.randn(shape).to(dtype)
    got, want = octavo.quantize(x.cuda(), block), octavo.quantize(x, block)
    assert_same_bits(got, want)
    assert_same_bits(octavo.dequantize(got, dtype), octavo.dequantize(want, dtype))


@pytest.mark.gpu
def test_any_layout_matmul():
    a, b = operands(70, 67, 301, "cuda", (48, 100))
    bias = integer_bias(67, "cuda")
    assert_exact(octavo.matmul(a, b, bias, max_sms=3), a, b, bias)


@pytest.mark.usefixtures("gpu_backend")
@pytest.mark.parametrize("block", BLOCKS)
@pytest.mark.parametrize(
    ("m", "n", "k", "dtype", "max_sms"),
    [
        (5, 72, 3088, torch.bfloat16, 0),  # Every split, laps of the ring, and a short end of K.
        (70, 131, 256, torch.float32, 0),  # An output that TMA cannot write.
        (130, 200, 3072, torch.bfloat16, 0),  # Large tiles split K, and TMA brings their scales.
        (264, 392, 656, torch.float16, 2),  # Many tiles a block, and odd tiles in pairs.
    ],
)
def test_every_plan_is_exact(m, n, k, dtype, max_sms, block):
    a, b = operands(m, n, k, "cuda", block)
    bias = integer_bias(n, "cuda")
    want = product(a, b, bias).to(dtype).cpu()
    assert_every_plan_gives(want, with_aligned_scales(a), b, bias, max_sms)


@pytest.mark.usefixtures("gpu_backend")
def test_a_scale_of_zero():
    """On sm80 it makes one tile start again, between two that do not."""
    a, b = operands(264, 64, 384, "cuda")
    a.scales[130, 1] = 0
    assert_every_plan_gives(product(a, b).bfloat16().cpu(), a, b, None, 1)


@pytest.mark.parametrize(
    "gpu_backend", [pytest.param("sm80", marks=pytest.mark.gpu)], indirect=True
)
@pytest.mark.parametrize("block", [(96, 128), (48, 128), None])
def test_a_second_launch_takes_the_last_channels(gpu_backend, block):
    """They start inside a block of scales."""
    if block is None:
        case = Product(130, 552, 256, "cuda", bias=True)
        a, b, bias, want = case.a, case.b, case.bias, case.expected(torch.bfloat16)
    else:
        a, b = operands(130, 552, 256, "cuda", block)
        bias = integer_bias(552, "cuda")
        want = product(a, b, bias).bfloat16()
    plans = [plan for plan in all_plans(a, b, max_sms=4) if "the last 40" in plan.description]
    assert plans
    for plan in plans:
        got = plan.run(a, b, torch.full_like(want, torch.nan), bias)
        assert torch.equal(got.cpu(), want.cpu()), plan.description


@pytest.mark.hopper
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("n", "k", "batch_invariant"),
    [
        (200, 5136, False),  # K is split, and ends short.
        (200, 5136, True),  # Laps of the ring.
        (9000, 272, False),  # Fewer stages than a pass.
    ],
)
def test_the_matmul_that_quantizes(n, k, batch_invariant, dtype):
    x = torch.randn(1, k).to(dtype).cuda()
    a, b, bias = octavo.quantize(x), operands(1, n, k, "cuda")[1], integer_bias(n, "cuda")
    assert "tile=8x64" in octavo.explain_matmul(a, b, batch_invariant=batch_invariant)
    options = {"out_dtype": torch.float32, "batch_invariant": batch_invariant}
    got = octavo.linear(x, b, bias, **options)
    assert torch.equal(got.cpu(), octavo.matmul(a, b, bias, **options).cpu())


def _assert_exact_on_the_host(case, dtype, **options):
    assert torch.equal(case.run(dtype, **options).cpu(), case.expected().cpu().to(dtype))


@pytest.mark.usefixtures("gpu_backend")
@pytest.mark.parametrize("block", BLOCKS)
@pytest.mark.parametrize(
    ("counts", "n", "k", "dtype", "max_sms"),
    [
        ([1, 0, 13, 30, 50, 70, 260, 3], 200, 400, torch.bfloat16, 4),  # Every shape, in pairs.
        ([1] * 20 + [100, 20], 131, 128, torch.float32, 2),  # Laps of the queue; no TMA out.
        ([2, 0, 150], 72, 1424, torch.float16, 2),  # No pairs, laps of the ring, scales by TMA.
        ([40, 3, 0], 256, 3088, torch.bfloat16, 12),  # K is split.
    ],
)
def test_grouped_matmul(counts, n, k, dtype, max_sms, block):
    _assert_exact_on_the_host(Grouped(counts, n, k, "cuda", block=block), dtype, max_sms=max_sms)


@pytest.mark.usefixtures("gpu_backend")
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("k", [128, 101])
def test_grouped_layouts(layout, k):
    case = Grouped([130] + [0] * 40 + [1], 64, k, "cuda", layout)
    _assert_exact_on_the_host(case, torch.bfloat16, max_sms=2)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("width", "block"), [(400, 128), (2000, None), (960, 96), (301, 128)])
def test_fused_quantizers(width, block, dtype):
    x, counts = torch.randn(2, 3, 2 * width).to(dtype), torch.tensor([3, 3])

    def steps(device):
        gate_up, weight = x.to(device), x[0, 0, :width].to(device)
        residual = gate_up[..., :width].clone()
        return [
            octavo.silu_mul_quantize(gate_up, block, counts=counts.to(device), limit=2.0),
            octavo.rms_norm_quantize(gate_up[..., width:], weight, block, residual=residual),
            residual,
        ]

    for got, want in zip(steps("cuda"), steps("cpu"), strict=True):
        assert_same_bits(got, want)


@pytest.mark.gpu
@pytest.mark.parametrize(("tokens", "hidden"), [(140, 128), (3, 67)])
def test_moe(tokens, hidden):
    layer = Layer(tokens, "cuda", hidden=hidden, choices=9)
    layer.assert_close(layer.run(first_expert=1, max_sms=4), first_expert=1)


@pytest.mark.usefixtures("gpu_backend")
@pytest.mark.parametrize(
    ("m", "n", "k", "dtype", "per_channel", "max_sms"),
    [
        (1, 64, 128, torch.float16, False, 0),  # Buffers that end at once.
        (
            5,
            72,
            2320,
            torch.bfloat16,
            False,
            0,
        ),  # Every split, laps of the ring, and a short end of K.
        (70, 131, 256, torch.float32, True, 0),
        (264, 392, 656, torch.float16, False, 2),  # Many tiles a block, and odd tiles in pairs.
        (70, 67, 301, torch.float16, True, 3),  # Rows that TMA cannot read.
    ],
)
def test_every_w4a8_plan_is_exact(m, n, k, dtype, per_channel, max_sms):
    case = Product(m, n, k, "cuda", per_channel=per_channel, bias=True)
    assert_every_plan_gives(case.expected(dtype).cpu(), case.a, case.b, case.bias, max_sms)


@pytest.mark.hopper
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize(
    ("n", "k", "max_sms"),
    [
        (64, 16, 0),  # Most threads have no values.
        (200, 16528, 0),  # K is split and ends short, and its scale takes two rounds of loads.
        (200, 5136, 2),  # Laps of the ring, over codes in several stages.
    ],
)
def test_the_w4a8_matmul_that_quantizes(n, k, max_sms, per_channel, dtype):
    case = Product(1, n, k, "cuda", per_channel=per_channel, bias=True)
    assert "tile=8x128" in octavo.explain_matmul(case.a, case.b, max_sms=max_sms)
    x = torch.randn(1, k).to(dtype)
    x[0, -1] = -9
    a = octavo.quantize_int8(x.cuda(), sums=True)
    options = {"out_dtype": torch.float32, "max_sms": max_sms}
    got = octavo.linear(x.cuda(), case.b, case.bias, **options)
    assert torch.equal(got.cpu(), octavo.matmul(a, case.b, case.bias, **options).cpu())


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("width", [400, 8208, 301])
def test_int8_quantizers(width, dtype):
    x = torch.randn(2, 2 * width).to(dtype)

    def steps(device):
        gate_up = x.to(device)
        gate, up = gate_up.chunk(2, 1)
        return [
            octavo.quantize_int8(gate, sums=True),
            octavo.silu_mul_quantize_int8(gate_up, sums=True),
            octavo.rms_norm_quantize_int8(gate, up[0], residual=up.clone(), sums=True),
        ]

    for got, want in zip(steps("cuda"), steps("cpu"), strict=True):
        assert all(
            map(torch.equal, (part.cpu() for part in vars(got).values()), vars(want).values())
        )
