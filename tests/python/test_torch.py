"""The operators as PyTorch sees them."""

import os
import subprocess
import sys
import weakref

import pytest
import torch

import octavo
from experts import Layer
from octavo._fakes import FAKES
from octavo._grouped import expert_arguments, grouped_arguments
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


@pytest.mark.parametrize("name", sorted(FAKES.keys() - {"quantize"}))
def test_opcheck(device, name, monkeypatch):
    # opcheck looks for changed inputs with torch.allclose, which cannot read FP8 by itself.
    allclose = torch.allclose
    monkeypatch.setattr(torch, "allclose", lambda x, y, **kw: allclose(x.float(), y.float(), **kw))
    a, b = operands(5, 136, 256, device)
    bias = torch.randn(136, device=device)
    x = torch.randn(5, 256, device=device)
    out = torch.zeros(5, 136, device=device)
    layer = Layer(5, device)
    experts = expert_arguments(layer.gate_up, layer.down, None)
    grouped = grouped_arguments(a, layer.gate_up)
    groups = (None, None, torch.tensor([0, 2, 2, 3, 5], device=device), None)
    layout = (128, 1e-4, False, True)
    int8 = (1e-4, torch.zeros(5, 1, device=device), torch.float16)
    arguments = {
        "quantize_int8": (x, 1e-4, None, None),
        "silu_mul_quantize_int8": (x, 7.0, *int8),
        "rms_norm_quantize_int8": (x, x[0].clone(), x.clone(), 1e-6, *int8),
        "grouped_matmul": (*grouped, None, *groups),
        "grouped_matmul_out": (*grouped, torch.zeros_like(x), *groups),
        "moe": (layer.x, layer.ids, layer.weights, *experts, 7.0),
        "silu_mul_quantize": (x[None], torch.tensor([5], device=device), 7.0, *layout),
        "rms_norm_quantize": (x, x[0].clone(), x.clone(), 1e-6, *layout),
        "dequantize": (*unpack("a", a), torch.float16),
        "matmul": (*matmul_arguments(a, b), torch.float16, bias, True, 4),
        "matmul_out": (*matmul_arguments(a, b), out, bias),
        "linear": (*linear_arguments(x, b, None), None),
        "linear_out": (*linear_arguments(x, b, None), out, None, True),
    }
    torch.library.opcheck(getattr(torch.ops.octavo, name), arguments[name])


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

    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True)
    for turn, m in enumerate([5, 18, 131]):
        x = torch.randn(m, 256, dtype=torch.bfloat16, device=device)
        with torch.compiler.set_stance("fail_on_recompile" if turn else "default"):
            results = compiled(x)
        for got, want in zip(results, layer(x), strict=True):
            assert got.stride() == want.stride()
            assert_same_bits(got, want)


def test_a_block_of_experts_compiles_once_with_m_dynamic(device):
    weight = torch.randn(256, device=device)
    first = Layer(1, device)

    def block(x, residual, ids, weights, offsets):
        a = octavo.rms_norm_quantize(x, weight, residual=residual)
        hidden = octavo.silu_mul_quantize(octavo.grouped_matmul(a, first.gate_up, offsets=offsets))
        filled = octavo.grouped_matmul(hidden, first.down, offsets=offsets, out=torch.empty_like(x))
        return filled, residual, octavo.moe(x, ids, weights, first.gate_up, first.down)

    torch.compiler.reset()
    compiled = torch.compile(block, fullgraph=True, dynamic=True)
    for turn, m in enumerate([7, 18, 131]):
        layer = Layer(m, device)
        rest = (layer.ids, layer.weights, torch.tensor([1, 1, 2, 4, m], device=device))
        with torch.compiler.set_stance("fail_on_recompile" if turn else "default"):
            results = compiled(layer.x, torch.ones_like(layer.x), *rest)
        for got, want in zip(results, block(layer.x, torch.ones_like(layer.x), *rest), strict=True):
            assert_same_bits(got, want)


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

    torch.compiler.reset()
    compiled = torch.compile(block, fullgraph=True, dynamic=True)
    for turn, m in enumerate([7, 18, 131]):
        x = torch.randn(m, 130, device=device)
        with torch.compiler.set_stance("fail_on_recompile" if turn else "default"):
            results = compiled(x)
        for got, want in zip(results, block(x), strict=True):
            assert_same_bits(got, want)


def test_quantizing_a_parameter_lets_it_be_freed(device):
    weight = torch.nn.Parameter(torch.randn(8, 128, device=device))
    alive = weakref.ref(weight)
    quantized = octavo.quantize(weight)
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


def test_meta_tensors_give_shapes():
    weight = normals(136, 256, (128, 128), "cpu").to("meta")
    assert octavo.linear(torch.empty(3, 5, 256, device="meta"), weight).shape == (3, 5, 136)


def test_results_do_not_depend_on_the_thread_count():
    x, weight = torch.randn(9, 512), normals(136, 512, (128, 128), "cpu")
    threads = torch.get_num_threads()
    try:
        torch.set_num_threads(1)
        alone = octavo.linear(x, weight)
        torch.set_num_threads(4)
        assert_same_bits(octavo.linear(x, weight), alone)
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
