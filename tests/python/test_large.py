"""Offsets beyond 32 bits."""

from dataclasses import replace

import pytest
import torch

import octavo
from experts import Grouped, stack
from four_bit import Product
from support import FP8, assert_exact, assert_same_bits, expected_quantization, operands, rows_of

pytestmark = pytest.mark.large


@pytest.mark.parametrize(
    ("shape", "block"), [((524416, 4096), 128), ((2_100_000, 16), 16), ((2_100_000, 3), 3)]
)
def test_quantize_reaches_the_last_rows(device, shape, block):
    x = torch.zeros(shape, dtype=torch.bfloat16, device=device)
    x[-200:].normal_()
    got = rows_of(octavo.quantize(x, block), slice(-300, None))
    assert_same_bits(got, expected_quantization(x[-300:].cpu(), (1, block)))


@pytest.mark.gpu
def test_whole_rows_and_dequantize_reach_the_last_rows():
    x = torch.zeros(524416, 4096, dtype=torch.bfloat16, device="cuda")
    x[-200:].normal_()
    got = octavo.quantize(x, None)
    want = expected_quantization(x[-300:].cpu(), (1, 4096))
    assert_same_bits(rows_of(got, slice(-300, None)), want)
    assert_same_bits(octavo.dequantize(got, x.dtype)[-300:], octavo.dequantize(want, x.dtype))


def far_apart(tensor):
    """The same values, with rows 2^30 bytes apart. The memory between is never touched."""
    stride = 2**30 // tensor.element_size()
    view = torch.empty_strided(tensor.shape, (stride, 1), dtype=tensor.dtype, device=tensor.device)
    return view.copy_(tensor)


@pytest.mark.parametrize("operand", ["a", "a.scales", "b", "out"])
def test_rows_far_apart(backend_device, operand):
    a, b = operands(5, 5 if operand == "b" else 8, 256, backend_device)
    out = torch.empty(5, b.shape[0], dtype=torch.bfloat16, device=backend_device)
    tensors = {"a": a.codes, "a.scales": a.scales, "b": b.codes, "out": out}
    tensors[operand] = far_apart(tensors[operand])
    got = octavo.matmul(
        octavo.QuantizedTensor(tensors["a"], tensors["a.scales"], a.block),
        octavo.QuantizedTensor(tensors["b"], b.scales, b.block),
        out=tensors["out"],
    )
    assert_exact(got, a, b)


@pytest.mark.gpu
@pytest.mark.parametrize("k", [128, 24])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_an_output_of_more_than_two_billion_values(k, dtype):
    a, b = operands(65600, 32776, k, "cuda")
    out = octavo.matmul(a, b, out_dtype=dtype)
    assert_exact(out[-200:], rows_of(a, slice(-200, None)), b)


@pytest.mark.parametrize("part", ["codes", "scales"])
def test_experts_far_apart(backend_device, part):
    case = Grouped([1, 0, 2, 0, 3], 8, 256, backend_device)
    matrices = getattr(case.b, part)
    case.b = replace(case.b, **{part: far_apart(matrices.flatten(1)).view_as(matrices)})
    case.assert_exact(case.run())


@pytest.mark.gpu
@pytest.mark.parametrize("k", [128, 24])
def test_a_grouped_output_of_more_than_two_billion_values(k):
    a, _ = operands(65610, 1, k, "cuda")
    b = stack(3, 32776, k, (128, 128), "cuda")
    out = octavo.grouped_matmul(a, b, offsets=torch.tensor([1, 65600, 65610], device="cuda"))
    for expert, rows in [(1, slice(65400, 65600)), (2, slice(65600, None))]:
        assert_exact(out[rows], rows_of(a, rows), rows_of(b, expert))


@pytest.mark.gpu
def test_fused_quantizers_reach_the_last_rows():
    x = torch.zeros(524416, 4096, dtype=torch.bfloat16, device="cuda")
    x[-200:].normal_()
    for step in (octavo.silu_mul_quantize, lambda rows: octavo.rms_norm_quantize(rows, rows[-1])):
        assert_same_bits(rows_of(step(x), slice(-300, None)), step(x[-300:].cpu()))


@pytest.mark.gpu
@pytest.mark.parametrize("k", [128, 24])
def test_a_w4a8_output_of_more_than_two_billion_values(k):
    case = Product(65600, 32776, k, "cuda")
    out = octavo.matmul(case.a, case.b)
    case.a = octavo.Int8Rows(case.a.codes[-200:], case.a.scales[-200:])
    assert_same_bits(out[-200:], case.expected(out.dtype))


def test_extents_of_two_billion_are_refused_at_once(device):
    x = torch.zeros(1, 1, device=device).expand(2**31, 1)
    with pytest.raises(ValueError, match=r"x: expected extents from 0 to 2\^31 - 1"):
        octavo.quantize(x)
    a = octavo.QuantizedTensor(x[:1].to(FP8).expand(2**31, 1), x, 128)
    with pytest.raises(ValueError, match=r"a\.codes: expected extents"):
        octavo.matmul(a, rows_of(a, slice(1)))
