"""How a layer treats its inputs. test_matmul.py covers the products themselves."""

import gc

import pytest
import torch

import octavo
from cases import Case, map_tensors, released
from formats import FORMATS, KINDS, NAMED, ROWS, TYPE_NAMES, Data, over
from support import FLOATS, FP8, assert_same_bits, embed

over_quantized_kinds = over(KINDS, lambda row: row.is_quantized)


def _with_padded_rows(codes):
    *rows, k = codes.shape
    return codes.new_empty((*rows, k + -k % 16))[..., :k].copy_(codes)


def assert_runs_as_explained(case, x, weight, input_format=None, batch_invariant=False, **options):
    """A layer has the bits of a product with quantised inputs, or else with plain ones.

    Returns whether they were quantised.
    """
    choices = {"input_format": input_format, "batch_invariant": batch_invariant}
    plan = octavo.explain_matmul(x, weight, **choices)
    got = octavo.linear(x, weight, case.bias, **choices, **options)
    assert got.dtype == x.dtype or options
    options = {"out_dtype": got.dtype, "batch_invariant": batch_invariant}
    quantized = f"inputs={TYPE_NAMES[case.row.format.byte_type]}" in plan
    if quantized:
        a = case.quantize(x)
        if x.is_cuda:  # The layer pads ragged rows, which keeps them off the slow kernel.
            a = map_tensors(a, _with_padded_rows, "codes")
        want = octavo.matmul(a, weight, case.bias, **options)
    else:
        assert f"inputs={TYPE_NAMES[x.dtype]}" in plan
        want = octavo.linear(x, weight, case.bias, input_format="none", **options)
    assert_same_bits(got, want)
    return quantized


@over(ROWS, lambda row: row.is_quantized)
def test_is_quantize_then_matmul(backend_device, row):
    """A lone token has a plan of its own, which may split K elsewhere unless told not to."""
    for turn, shape in enumerate([(384,), (0, 384), (5, 384), (2, 35, 384)] * 3):
        dtype = FLOATS[turn // 4]
        case = Case(row, 1, 72, 384, backend_device, Data.RANDOM, bias=dtype)
        x = torch.randn(shape, device=backend_device).to(dtype)
        options = {"batch_invariant": len(shape) == 1}
        quantized = assert_runs_as_explained(case, x, case.b, row.permission, **options)
        may_decline = backend_device == "cuda" and dtype != torch.float32
        assert quantized or may_decline or row.is_tuned_on_sm90_alone
        if released(case.b) is not None:
            assert assert_runs_as_explained(case, x, released(case.b), **options)


@over(FORMATS)
@pytest.mark.parametrize("input_format", ["none", "fp8", "int8"])
def test_an_input_format_permits_only_the_weights_own_type(device, format, input_format):
    case = Case(NAMED[f"{format.name}-by-bf16"], 70, 72, 272, device, Data.RANDOM)
    may = input_format == TYPE_NAMES[format.byte_type] and (
        format.byte_type == FP8 or format.scales_once
    )
    for weight in filter(None, [case.b, released(case.b)]):
        quantized = assert_runs_as_explained(case, case.a, weight, input_format)
        assert quantized <= may if device == "cuda" or format.has_records else quantized == may


@over_quantized_kinds
def test_batch_invariant_layers_choose_alike_for_any_m(device, row):
    tall, n, k = (4096, 4096, 4096) if device == "cuda" else (70, 40, 272)
    weight = row.format.draw(n, k, device, Data.RANDOM, torch.float32)
    x = torch.randn(tall, k, device=device).bfloat16()
    options = {"batch_invariant": True, "input_format": TYPE_NAMES[row.inputs]}
    want = octavo.linear(x, weight, **options)[0]
    for rows in (x[:1], x[:33], x[: tall // 4], embed(x[:3], offset=1)):
        assert_same_bits(octavo.linear(rows, weight, **options)[0], want)


@pytest.mark.gpu
@over(FORMATS, lambda format: format.takes_halves)
def test_inputs_that_a_tuned_kernel_cannot_read_are_copied(format):
    case = Case(NAMED[f"{format.name}-by-bf16"], 5, 72, 301, "cuda")
    assert not case.with_inputs(lambda x: embed(x, offset=1)).explain().startswith("any_layout")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("fault", [0.0, torch.nan, torch.inf])
@over_quantized_kinds
def test_a_lone_row_of_any_magnitude(device, row, dtype, fault):
    """An H100's matmul quantises it itself."""
    case = Case(row, 1, 136, 1024, device, Data.RANDOM)
    least, most = (-140, 100) if dtype == torch.bfloat16 else (-26, 12)
    for power in torch.linspace(least, most, 8):
        x = (torch.randn(1, 1024) * 2**power).to(dtype).to(device)
        x[0, 128:256] = 0
        x[0, 700] = fault
        options = {"out_dtype": torch.float32, "batch_invariant": True}
        assert_runs_as_explained(case, x, released(case.b) or case.b, row.permission, **options)


@over_quantized_kinds
def test_ragged_and_strided(backend_device, row):
    for k in (0, 1, 301):
        case = Case(row, 1, 9, k, backend_device, Data.RANDOM, bias=torch.float32)
        x = embed(torch.randn(7, k, device=backend_device).half(), offset=1, gap=3)
        out = embed(torch.empty(7, 9, device=backend_device), gap=2)
        assert octavo.linear(x, case.b, out=out) is out
        assert_runs_as_explained(case, x, released(case.b) or case.b, row.permission, out=out)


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


@over(FORMATS)
@pytest.mark.parametrize("input_format", [None, "none"])
def test_stays_near_the_unquantized_product(device, format, input_format):
    """Rounding an operand adds about 2.6% in FP8, 1% in INT8 and 12% in 4 bits, in squares."""
    x, weight = torch.randn(16, 1024, device=device), torch.randn(2048, 1024, device=device)
    want = x @ weight.T
    error = octavo.linear(x, format.quantize(weight), input_format=input_format) - want
    limit = {"fp8": 0.045, "int8": 0.02, "qserve": 0.15, "uint4": 0.15, "e2m1": 0.15}[format.family]
    assert (error.norm(dim=1) / want.norm(dim=1)).max() < limit


@over_quantized_kinds
def test_tall_inputs_pass_through_the_workspace_in_batches(device, row):
    case = Case(row, 1, 2, 8192, device, Data.RANDOM)
    x = torch.randn(4100, 1, device=device).bfloat16() * torch.randn(8192, device=device).bfloat16()
    weight = released(case.b) or case.b
    assert_runs_as_explained(case, x, weight, row.permission, batch_invariant=True)


@pytest.mark.gpu
@over_quantized_kinds
def test_needs_at_most_32_mb_beyond_its_output(row):
    case = Case(row, 1, 256, 16384, "cuda")
    x = torch.randn(8192, 16384, dtype=torch.bfloat16, device="cuda")
    a, out = case.quantize(x), x.new_empty(8192, 256)
    gc.collect()  # Or an earlier test's tensors may be freed during this one.
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    octavo.matmul(a, case.b, out=out)
    octavo.linear(x, case.b, out=out, input_format="none")
    assert torch.cuda.max_memory_allocated() == before
    octavo.linear(x, case.b, out=out, input_format=row.permission)
    assert 0 < torch.cuda.max_memory_allocated() - before <= 32_000_000
    assert torch.cuda.memory_allocated() == before
