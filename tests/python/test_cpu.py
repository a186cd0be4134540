"""Each instruction set against the scalar reference, and against itself on other threads."""

import contextlib
import os
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import octavo
from experts import Grouped, Layer
from four_bit import Product
from support import (
    FLOATS,
    FP8,
    assert_exact,
    assert_same_bits,
    embed,
    integers,
    normals,
    operands,
    rows_of,
    values,
)

pytestmark = pytest.mark.usefixtures("cpu_isa")

WEIGHT_TYPES = {"fp8": FP8, "int8": torch.int8}
SPECIALS = torch.tensor([0.0, -0.0, 1e-40, -1e-30, 6e-8, 448, 65504, 3e38, torch.inf, torch.nan])


def tensors_of(results):
    for result in results:
        parts = [result] if isinstance(result, torch.Tensor) else vars(result).values()
        yield from (part for part in parts if isinstance(part, torch.Tensor))


def assert_same_results(got, want):
    """NaNs may differ in their sign and payload."""
    for ours, theirs in zip(tensors_of(got), tensors_of(want), strict=True):
        faults = theirs.float().isnan()
        assert torch.equal(ours.float().isnan(), faults)
        assert_same_bits(ours.float().masked_fill(faults, 0), theirs.float().masked_fill(faults, 0))


def assert_matches_the_reference(steps):
    with mock.patch.dict(os.environ, OCTAVO_BACKEND="reference"):
        want = steps()
    assert_same_results(steps(), want)


@contextlib.contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def random_weight(format, n, k, block):
    return octavo.quantize_weight(torch.randn(n, k), format, group_size=block)


def unquantized(x, weight):
    return octavo.linear(x, weight, out_dtype=torch.float32, input_format="none")


def test_the_plan_names_the_instruction_set(cpu_isa):
    assert octavo.explain_matmul(*operands(1, 8, 8, "cpu")).startswith(f"cpu {cpu_isa} ")


@given(
    rows=st.integers(1, 9),
    cols=st.sampled_from([1, 7, 64, 333, 4097, 8300]),
    block=st.sampled_from([1, 32, 100, 128, None]),
    dtype=st.sampled_from(FLOATS),
    step=st.sampled_from([1, 1, 3]),
    faults=st.integers(0, 3),
    limit=st.sampled_from([None, 1.5]),
)
def test_quantizers_give_the_references_bits(rows, cols, block, dtype, step, faults, limit):
    x = torch.randn(rows, 2 * cols) * torch.exp2(torch.randint(-12, 8, (rows, 1)))
    x.view(-1)[torch.randint(x.numel(), (faults,))] = SPECIALS[
        torch.randint(len(SPECIALS), (faults,))
    ]
    x = embed(x.to(dtype), step=step)
    gate, up = x.chunk(2, 1)

    def steps():
        residuals = up.clone(), up.clone()
        tiles = octavo.quantize(x, (4, block), scale_format="ue8m0")
        return [
            tiles,
            octavo.dequantize(tiles, dtype),
            octavo.quantize(x, block),
            octavo.silu_mul_quantize(x, block, limit=limit),
            octavo.rms_norm_quantize(gate, up[0], block, residual=residuals[0]),
            octavo.quantize_int8(x, scale_dtype=dtype, sums=True),
            octavo.silu_mul_quantize_int8(x, limit=limit, sums=True),
            octavo.rms_norm_quantize_int8(gate, up[0], residual=residuals[1], sums=True),
            *residuals,
        ]

    assert_matches_the_reference(steps)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_16_bit_value_gives_the_references_bits(dtype):
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).view(-1, 32)
    beside_448 = torch.cat([every, torch.full_like(every, 448)], 1)
    beside_itself = torch.cat([every, -every], 1)
    codes = torch.arange(256, dtype=torch.uint8).view(FP8).expand(4000, -1)
    scaled = octavo.QuantizedTensor(
        codes, torch.exp2(torch.linspace(-140, 125, 4000))[:, None], 256
    )
    assert_matches_the_reference(
        lambda: [
            octavo.quantize(beside_448, None),
            octavo.quantize(every, None),
            octavo.silu_mul_quantize(beside_448, 1),
            octavo.quantize_int8(every),
            octavo.quantize_int8(beside_448),
            # Subnormal scales are rounded so coarsely that codes need clamping.
            octavo.quantize_int8(beside_itself, scale_dtype=torch.float16, floor=1e-30),
            octavo.dequantize(scaled, dtype),
        ]
    )


@pytest.mark.parametrize(
    ("m", "n", "k", "block"),
    [
        *[(m, 37, 1200, (128, 128)) for m in range(1, 9)],  # Every size of batch.
        *[(m, 37, 300, (128, 128)) for m in (16, 17, 32, 33)],  # Around AMX's registers.
        (300, 70, 4500, (128, 128)),  # Several of AMX's panels, and a shorter last tile.
        (150, 600, 2100, (128, 128)),  # Several tiles each way, and several panels.
        (2, 9, 80_000, (1, 80_000)),  # Several long panels.
        (5, 40, 3000, (3, 200)),  # Blocks that end inside a segment.
        (80, 40, 700, (32, 32)),
    ],
)
def test_fp8_blocking(m, n, k, block):
    a, b = operands(m, n, k, "cpu", block)
    assert_exact(octavo.matmul(a, b, out_dtype=torch.float32), a, b)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("format", WEIGHT_TYPES)
def test_every_weight_code_keeps_its_value(format, dtype):
    """Each channel has one code that is not 0, and these lie in every place of a vector."""
    every = torch.arange(256, dtype=torch.uint8)
    codes = every.diag().view(WEIGHT_TYPES[format])
    got = unquantized(
        torch.ones(1, 256, dtype=dtype), octavo.Weight(format, codes, torch.ones(256, 1))
    )
    torch.testing.assert_close(got[0], codes.float().diag(), rtol=0, atol=0, equal_nan=True)


def test_every_token_code_keeps_its_value():
    codes = torch.arange(256, dtype=torch.uint8).diag().view(FP8)
    a = octavo.QuantizedTensor(codes, torch.ones(256, 1), 256)
    b = octavo.QuantizedTensor(torch.ones(1, 256).to(FP8), torch.ones(1, 1), 256)
    got = octavo.matmul(a, b, out_dtype=torch.float32)
    torch.testing.assert_close(got[:, 0], codes.float().diag(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("format", WEIGHT_TYPES)
def test_unquantized_inputs_are_not_rounded(format, dtype):
    x = torch.randn(20, 100).to(dtype)
    x[3, 5], x[4, 6] = torch.finfo(dtype).max, torch.finfo(dtype).tiny
    identity = octavo.Weight(format, torch.eye(100).to(WEIGHT_TYPES[format]), torch.ones(100, 1))
    assert torch.equal(unquantized(x, identity), x.float())


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("format", WEIGHT_TYPES)
@pytest.mark.parametrize(
    ("m", "n", "k", "block"),
    [
        (140, 530, 1100, (1, 1100)),  # Several tiles each way, and several panels.
        (120, 40, 4500, (128, 128)),  # Several of AMX's panels.
        (7, 37, 1300, (1, 16)),  # More blocks than a span has scales for.
        (5, 40, 2000, (3, 600)),  # Blocks that end inside a span.
    ],
)
def test_unquantized_blocking(m, n, k, block, format, dtype):
    b = integers(n, k, block, "cpu")
    weight = octavo.Weight(format, b.codes.float().to(WEIGHT_TYPES[format]), b.scales, block)
    x = embed(torch.randint(-7, 8, (m, k)).to(dtype), offset=1, gap=3)
    assert torch.equal(unquantized(x, weight), (x.double() @ values(b).T).float())


@pytest.mark.parametrize("block", [None, (None, None)], ids=["per_channel", "per_tensor"])
@pytest.mark.parametrize(
    ("m", "n", "k"),
    [
        *[(m, 37, 1200) for m in (*range(1, 8), 16, 17, 33)],
        (270, 530, 200),  # Several tiles each way.
        (240, 40, 4200),  # Several panels.
    ],
)
def test_int8_blocking(m, n, k, block):
    def codes(rows):
        return torch.randint(-128, 128, (rows, k), dtype=torch.int8)

    a, bias = octavo.Int8Rows(codes(m), torch.rand(m)), torch.randn(n)
    b = octavo.Weight("int8", codes(n), torch.rand(1 if block else n, 1), block)
    assert_matches_the_reference(lambda: [octavo.matmul(a, b, bias, out_dtype=torch.float32)])


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize(
    ("m", "n", "k"),
    [
        *[(m, 70, 300) for m in (*range(1, 10), 16, 17, 32, 33)],
        (200, 600, 1024),
        (20, 40, 20_000),
        (300, 70, 7000),  # Several of AMX's panels, and a shorter last tile.
    ],
)
def test_w4a8_blocking(m, n, k, per_channel):
    case = Product(m, n, k, "cpu", per_channel=per_channel, bias=True)
    got = octavo.matmul(case.a, case.b, case.bias, out_dtype=torch.float32)
    assert_same_bits(got, case.expected(torch.float32))


def test_a_rows_bits_do_not_depend_on_its_batch():
    a, b = operands(200, 70, 4500, "cpu", make=normals)
    whole = octavo.matmul(a, b, out_dtype=torch.float32)
    for rows in (slice(0, 1), slice(7, 20), slice(150, 190)):
        assert_same_bits(octavo.matmul(rows_of(a, rows), b, out_dtype=torch.float32), whole[rows])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("format", "block"), [("fp8", 32), ("int8", None)])
def test_an_unquantized_rows_bits_do_not_depend_on_its_batch(format, block, dtype):
    x, weight = torch.randn(150, 4500).to(dtype), random_weight(format, 40, 4500, block)
    whole = unquantized(x, weight)
    for rows in (slice(0, 1), slice(7, 20), slice(100, 140)):
        assert_same_bits(unquantized(x[rows], weight), whole[rows])


def test_calls_can_alternate_with_pytorchs():
    """Both may use AMX, whose registers each shapes its own way."""
    a, b = operands(40, 300, 512, "cpu")
    x, weight = torch.randn(40, 520).bfloat16(), torch.randn(300, 520).bfloat16()
    theirs = torch.nn.functional.linear(x, weight)
    for _ in range(3):
        assert_exact(octavo.matmul(a, b, out_dtype=torch.float32), a, b)
        assert_same_bits(torch.nn.functional.linear(x, weight), theirs)


def test_every_thread_treats_subnormals_as_the_caller_does():
    codes = torch.full((2048, 1024), 0.125).to(FP8)
    tiny = octavo.QuantizedTensor(codes, torch.full((2048, 8), 2.3e-38), 128)
    with threads(3):
        assert octavo.dequantize(tiny).all()
        if not torch.set_flush_denormal(True):
            pytest.skip("needs a processor that can flush subnormals")
        try:
            flushed = octavo.dequantize(tiny)
        finally:
            torch.set_flush_denormal(False)
        assert not flushed.any()


def test_results_do_not_depend_on_the_threads():
    a, b = operands(90, 520, 2304, "cpu", make=normals)
    grouped, layer = Grouped([3, 0, 100, 1], 300, 512, "cpu"), Layer(70, "cpu")
    four_bit, x = Product(90, 520, 2304, "cpu"), torch.randn(90, 2304)
    int8 = random_weight("int8", 520, 2304, None)

    def steps():
        return [
            octavo.matmul(a, b, out_dtype=torch.float32),
            grouped.run(torch.float32),
            layer.run(),
            octavo.matmul(four_bit.a, four_bit.b),
            octavo.linear(x, int8),
            unquantized(x, int8),
            unquantized(x.bfloat16(), int8),
            octavo.quantize(x, (128, 128)),
            octavo.rms_norm_quantize_int8(x, x[0], sums=True),
        ]

    with threads(1):
        want = steps()
    for count in (2, 5):
        with threads(count):
            assert_same_results(steps(), want)
