"""Runs every GPU kernel through each of its branches. `make sanitize` runs this file."""

import pytest
import torch

import octavo
from octavo._plans import all_plans
from support import (
    FLOATS,
    assert_exact,
    assert_same_bits,
    integer_bias,
    operands,
    product,
)

BLOCKS = [(128, 128), (1, 128), (64, 64), (32, 32)]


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


@pytest.mark.hopper
@pytest.mark.parametrize("block", BLOCKS)
@pytest.mark.parametrize(
    ("m", "n", "k", "dtype", "max_sms"),
    [
        (5, 72, 3088, torch.bfloat16, 0),  # Every split, laps of the ring, and a short end of K.
        (70, 131, 256, torch.float32, 0),  # An output that TMA cannot write.
        (264, 392, 656, torch.float16, 2),  # Many tiles a block, and odd tiles in pairs.
    ],
)
def test_every_plan_is_exact(m, n, k, dtype, max_sms, block):
    a, b = operands(m, n, k, "cuda", block)
    bias = integer_bias(n, "cuda")
    want = product(a, b, bias).to(dtype).cpu()
    blank = torch.full_like(want, torch.nan)
    for plan in all_plans(a, b, max_sms=max_sms):
        assert torch.equal(plan.run(a, b, blank.cuda(), bias).cpu(), want), plan.description
