"""The operators as PyTorch sees them."""

import os
import subprocess
import sys
import weakref

import pytest
import torch

import octavo
from cases import Case
from experts import Layer
from formats import FORMATS, KINDS, Data, over
from indexed import Paged
from octavo._fakes import FAKES
from octavo._grouped import grouped_arguments
from octavo._indexer_keys import paged
from octavo._moe.call import Call, moe_arguments
from octavo._operands import linear_arguments, matmul_arguments
from octavo._quantize import unpack
from support import assert_exact, assert_same_bits, normals, operands


@pytest.mark.parametrize("shape", [(300,), (5, 300), (3, 5, 300), (0, 128)])
@pytest.mark.parametrize("block_rows", [1, 4])
@pytest.mark.parametrize("column_major", [False, True])
def test_opcheck_quantize(device, shape, block_rows, column_major):
    x = torch.randn(shape, device=device)
    torch.library.opcheck(
        torch.ops.octavo.quantize, (x, block_rows, 128, 1e-4, False, column_major)
    )


@pytest.fixture
def opcheck(monkeypatch):
    # opcheck looks for changed inputs with torch.allclose, which cannot read FP8 by itself.
    allclose = torch.allclose
    monkeypatch.setattr(torch, "allclose", lambda x, y, **kw: allclose(x.float(), y.float(), **kw))
    return lambda name, arguments: torch.library.opcheck(getattr(torch.ops.octavo, name), arguments)


DENSE = {"matmul", "matmul_out", "linear", "linear_out"}


@over(KINDS, lambda row: row.inputs not in (torch.float16, torch.float32))
def test_opcheck_dense(device, row, opcheck):
    """N and K are ragged, so a packed weight's tensors do not show its shape."""
    case = Case(row, 5, 50, 200, device, bias=torch.float32)
    out = torch.zeros(5, 50, device=device)
    if row.is_quantized:
        operands = matmul_arguments(case.a, case.b)
        opcheck("matmul", (*operands, torch.float16, case.bias, True, 4))
        opcheck("matmul_out", (*operands, out, case.bias))
        opcheck("matmul_out", (*operands, out, None, False, 0, False, torch.ones_like(out)))
    else:
        opcheck("linear", (*linear_arguments(case.a, case.b, None), None))
        opcheck("linear_out", (*linear_arguments(case.a, case.b, "none"), out, case.bias, True))


@pytest.mark.parametrize("name", sorted(FAKES.keys() - DENSE - {"quantize"}))
def test_opcheck(device, name, opcheck):
    a, _ = operands(5, 136, 256, device)
    x = torch.randn(5, 256, device=device)
    layer = Layer(5, device)
    moe = moe_arguments(
        Call(layer.x, layer.ids, layer.weights, layer.gate_up, layer.down, limit=7.0)
    )
    grouped = grouped_arguments(a, layer.gate_up)
    groups = (None, None, torch.tensor([0, 2, 2, 3, 5], device=device), None)
    layout = (128, 1e-4, False, True)
    int8 = (1e-4, torch.zeros(5, 1, device=device), torch.float16)
    weight = octavo.quantize_weight(x, "int4")
    records, channel_scales, _, _, format, _, cols, _, size = weight.repacked.arguments()
    stored = weight.codes, weight.scales, weight.zeros, None
    moved = (records, channel_scales, format, cols, size, *stored)
    q, cache, head_weights, lengths, table = Paged([70, 9], 2, 4, 32).arguments(device)
    scoring = paged(q, cache, head_weights, lengths, table)
    indices = torch.tensor([0, 3, 5], device=device)
    arguments = {
        "indexer_score": (*scoring, x.new_zeros(4, 70), False, False, 0),
        "indexer_select": (*scoring, lengths.new_zeros(4, 8), 70, False, 0),
        "indexer_store": (x[:3, :32], indices, cache, True),
        "indexer_gather": (cache, table, indices, q.new_empty(5, 32), x.new_zeros(5, 1)),
        "prepare_padding": (indices, 3, 2, x.clone(), True),
        "quantize_int8": (x, 1e-4, None, None),
        "silu_mul_quantize_int8": (x, 7.0, *int8),
        "rms_norm_quantize_int8": (x, x[0].clone(), x.clone(), 1e-6, *int8),
        "grouped_matmul": (*grouped, None, *groups),
        "grouped_matmul_out": (*grouped, torch.zeros_like(x), *groups),
        "moe": (*moe, None),
        "moe_out": (*moe, torch.zeros_like(x)),
        "moe_in_place": (*moe, None),
        "check_moe": (*moe, None),
        "silu_mul_quantize": (x[None], torch.tensor([5], device=device), 7.0, *layout),
        "rms_norm_quantize": (x, x[0].clone(), x.clone(), 1e-6, *layout),
        "dequantize": (*unpack("a", a), torch.float16),
        "repack": moved,
        "unpack": moved,
    }
    opcheck(name, arguments[name])


def assert_compiles_once(function, arguments_for):
    """For any number of rows, and with the results of eager calls."""
    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, dynamic=True)
    for turn, m in enumerate([7, 18, 131]):
        arguments = arguments_for(m)
        with torch.compiler.set_stance("fail_on_recompile" if turn else "default"):
            results = compiled(*(each.clone() for each in arguments))
        for got, want in zip(results, function(*arguments), strict=True):
            assert got.stride() == want.stride()
            assert_same_bits(got, want)


def test_layers_of_every_kind_compile_once_with_m_dynamic(device):
    cases = [
        Case(row, 1, 50, 200, device, Data.RANDOM, bias=torch.float32)
        for row in KINDS
        if row.inputs == torch.bfloat16
    ]

    def layers(x):
        results = []
        for case in cases:
            results.append(octavo.linear(x, case.b, case.bias))
            out = x.new_empty(x.shape[0], 50)
            results.append(octavo.linear(x, case.b, out=out, input_format="none"))
            if case.row.format.takes_bytes:
                results.append(octavo.matmul(case.quantize(x), case.b))
        return results

    assert_compiles_once(layers, lambda m: [torch.randn(m, 200, device=device).bfloat16()])


def test_compiles_once_with_m_dynamic(device):
    weight = normals(136, 256, (128, 128), device)
    bias = torch.randn(136, device=device)

    def layer(x):
        a = octavo.quantize(x, scale_layout="column_major")
        filled = octavo.matmul(a, weight, out=x.new_empty(x.shape[0], 136))
        codes, scales = octavo.compat.act_quant(x)
        dropped_in = octavo.compat.w8a8_block_fp8_matmul(
            codes, weight.codes, scales, weight.scales, [128, 128]
        )
        whole = octavo.dequantize(octavo.quantize(x, (None, None)))
        return a.codes, a.scales, filled, dropped_in, whole, octavo.linear(x, weight, bias)

    assert_compiles_once(layer, lambda m: [torch.randn(m, 256, device=device).bfloat16()])


def test_a_block_of_experts_compiles_once_with_m_dynamic(device):
    weight = torch.randn(256, device=device)
    first = Layer(1, device)

    def block(x, residual, ids, weights, offsets):
        a = octavo.rms_norm_quantize(x, weight, residual=residual)
        hidden = octavo.silu_mul_quantize(octavo.grouped_matmul(a, first.gate_up, offsets=offsets))
        filled = octavo.grouped_matmul(hidden, first.down, offsets=offsets, out=torch.empty_like(x))
        return filled, residual, octavo.moe(x, ids, weights, first.gate_up, first.down)

    def arguments_for(m):
        layer, offsets = Layer(m, device), torch.tensor([1, 1, 2, 4, m], device=device)
        return layer.x, torch.ones_like(layer.x), layer.ids, layer.weights, offsets

    assert_compiles_once(block, arguments_for)


@pytest.mark.parametrize("group_size", [128, None])
def test_a_w4a8_block_compiles_once_with_m_dynamic(device, group_size):
    up, down = (
        octavo.quantize_int4(torch.randn(n, k, device=device), group_size)
        for n, k in [(200, 130), (130, 100)]
    )
    gains, qserve = (
        torch.randn(130, device=device),
        octavo.quantize_int4(torch.randn(32, 128, device=device)),
    )

    def block(x):
        hidden = octavo.matmul(octavo.rms_norm_quantize_int8(x, gains, sums=True), up)
        a = octavo.quantize_int8(x[:, :128])
        return (
            octavo.matmul(octavo.silu_mul_quantize_int8(hidden, sums=True), down),
            octavo.linear(x, up),
            octavo.compat.qserve_w4a8_per_group_gemm(
                a.codes,
                qserve.packed,
                qserve.group_zeros,
                qserve.group_scales,
                qserve.scales,
                a.scales,
            ),
        )

    assert_compiles_once(block, lambda m: [torch.randn(m, 130, device=device)])


@pytest.mark.parametrize(
    "quantize", [octavo.quantize, *(each.quantize for each in FORMATS if each.scales_once)]
)
def test_quantizing_a_parameter_lets_it_be_freed(device, quantize):
    weight = torch.nn.Parameter(torch.randn(8, 128, device=device))
    alive = weakref.ref(weight)
    quantized = quantize(weight)
    del weight
    assert alive() is None
    assert not quantized.scales.requires_grad


def test_autograd_notices_that_out_was_overwritten(device):
    out = torch.ones(4, 8, device=device)
    loss = (torch.ones_like(out, requires_grad=True) * out).sum()
    octavo.matmul(*operands(4, 8, 128, device), out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_inference_mode(device):
    a, b = operands(4, 8, 128, device)
    with torch.inference_mode():
        out = octavo.matmul(a, b, out=torch.empty(4, 8, device=device))
    assert_exact(out, a, b)


@over(FORMATS)
def test_meta_tensors_give_shapes(format):
    weight = format.draw(136, 256, "cpu", Data.EXACT, torch.float32).to("meta")
    assert octavo.linear(torch.empty(3, 5, 256, device="meta"), weight).shape == (3, 5, 136)


@over(KINDS)
def test_results_do_not_depend_on_the_thread_count(row):
    case = Case(row, 9, 136, 512, "cpu", Data.RANDOM)
    threads = torch.get_num_threads()
    try:
        torch.set_num_threads(1)
        alone = case.run()
        torch.set_num_threads(4)
        assert_same_bits(case.run(), alone)
    finally:
        torch.set_num_threads(threads)


IMPORT_THEN_FORK = """
import os, torch, octavo
octavo.quantize(torch.ones(1, 128))
# A child cannot use CUDA if its parent has made any CUDA call.
if os.fork() == 0:
    os._exit(0 if torch.cuda.is_available() == (os.environ["HAS_GPU"] == "True") else 1)
assert os.wait()[1] == 0 and not torch.cuda.is_initialized()
"""


def test_importing_makes_no_cuda_call():
    environment = os.environ | {"HAS_GPU": str(torch.cuda.is_available())}
    subprocess.run([sys.executable, "-c", IMPORT_THEN_FORK], check=True, env=environment)
