from functools import partial

import pytest
import torch

import octavo
from four_bit import Product
from support import FLOATS, assert_same_bits, embed, normals


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("shape", [(384,), (0, 384), (5, 384), (2, 70, 384)])
@pytest.mark.parametrize("block", [(128, 128), (128, 256), (1, 384), (32, 32)])
def test_is_quantize_then_matmul(backend_device, shape, block, dtype):
    x = torch.randn(shape, device=backend_device).to(dtype)
    weight = normals(136, 384, block, backend_device)
    bias = torch.randn(136, device=backend_device).to(dtype)
    want = octavo.matmul(octavo.quantize(x, block[1]), weight, bias, out_dtype=dtype)
    assert_same_bits(octavo.linear(x, weight, bias), want)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("fault", [0.0, torch.nan, torch.inf])
@pytest.mark.parametrize("form", ["fp8", "per_group", "per_channel"])
def test_a_lone_row_of_any_magnitude(device, form, dtype, fault):
    """An H100's matmul quantises it itself."""
    if form == "fp8":
        weight, quantize = normals(136, 1024, (64, 128), device), octavo.quantize
    else:
        weight = Product(1, 136, 1024, device, per_channel=form == "per_channel").b
        quantize = partial(octavo.quantize_int8, sums=True)
    least, most = (-140, 100) if dtype == torch.bfloat16 else (-26, 12)
    for power in torch.linspace(least, most, 8):
        x = (torch.randn(1, 1024) * 2**power).to(dtype).to(device)
        x[0, 128:256] = 0
        x[0, 700] = fault
        want = octavo.matmul(quantize(x), weight, out_dtype=torch.float32)
        assert_same_bits(octavo.linear(x, weight, out_dtype=torch.float32), want)


@pytest.mark.parametrize("k", [0, 1, 301])
def test_ragged_and_strided(backend_device, k):
    x = embed(torch.randn(7, k, device=backend_device).half(), offset=1, gap=3)
    weight = normals(9, k, (128, 128), backend_device)
    bias = torch.randn(9, device=backend_device)
    out = embed(torch.empty(7, 9, device=backend_device), gap=2)
    assert octavo.linear(x, weight, bias, out=out) is out
    assert_same_bits(out, octavo.matmul(octavo.quantize(x), weight, bias, out_dtype=torch.float32))


def test_tensors_mapped_from_a_file_at_any_byte():
    def misaligned(tensor):
        data = bytearray(1 + tensor.nbytes)
        view = torch.frombuffer(data, dtype=tensor.dtype, offset=1).view(tensor.shape)
        assert view.data_ptr() % 2
        return view.copy_(tensor)

    x, weight, bias = torch.randn(3, 128), torch.randn(8, 128), torch.randn(8)
    want = octavo.linear(x, octavo.quantize(weight), bias)
    w = octavo.quantize(misaligned(weight))
    w = octavo.QuantizedTensor(w.codes, misaligned(w.scales), w.block)
    out = misaligned(torch.zeros(3, 8))
    assert_same_bits(octavo.linear(misaligned(x), w, misaligned(bias), out=out), want)


def test_stays_near_the_unquantized_product(device):
    x = torch.randn(16, 1024, device=device)
    weight = torch.randn(256, 1024, device=device)
    want = x @ weight.T
    error = octavo.linear(x, octavo.quantize(weight, (128, 128))) - want
    # Each operand's rounding adds about 2.6%, and the two add in squares.
    assert (error.norm(dim=1) / want.norm(dim=1)).max() < 0.045


def test_tall_inputs_pass_through_the_workspace_in_batches(device):
    x = torch.randn(4100, 8192, device=device).bfloat16()
    weight = normals(8, 8192, (128, 128), device)
    want = octavo.matmul(octavo.quantize(x), weight, batch_invariant=True)
    assert_same_bits(octavo.linear(x, weight, batch_invariant=True), want)


@pytest.mark.gpu
def test_needs_at_most_32_mb_beyond_its_output():
    x = torch.randn(8192, 16384, dtype=torch.bfloat16, device="cuda")
    a, weight = octavo.quantize(x), normals(256, 16384, (128, 128), "cuda")
    out = torch.empty(8192, 256, dtype=torch.bfloat16, device="cuda")
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    octavo.matmul(a, weight, out=out)
    assert torch.cuda.max_memory_allocated() == before
    octavo.linear(x, weight, out=out)
    assert 0 < torch.cuda.max_memory_allocated() - before <= 32_000_000
    assert torch.cuda.memory_allocated() == before
