"""Streams, threads, devices and CUDA graphs."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import pytest
import torch

import octavo
from cases import Case, released
from experts import Layer
from formats import KINDS, over
from four_bit import Product
from plans import extremes
from support import assert_exact, assert_same_bits, normals, operands

pytestmark = pytest.mark.gpu

FIRST_CALL_IN_A_GRAPH = """
import torch, octavo
x = torch.randn(300, 512, dtype=torch.bfloat16, device="cuda")
weight = torch.randn(256, 512, device="cuda")

def layer():
    w = octavo.quantize(weight, (128, 128))
    others = [octavo.quantize_weight(weight, format) for format in ("fp8", "int8")]
    odd = octavo.quantize(weight[:, :301], (128, 128))
    gate_up = octavo.quantize(weight.view(2, 128, 512), (128, 128))
    down = octavo.quantize(weight.view(4, 512, 64)[:2], (128, 128))
    return [octavo.linear(x, w), octavo.linear(x[:1], w), octavo.linear(x[:, :301], odd),
            *(octavo.linear(rows, each, input_format=inputs) for each in (w, *others)
              for rows in (x, x[:1]) for inputs in (None, "none")),
            octavo.dequantize(w), octavo.dequantize(octavo.rms_norm_quantize(x, x[0])),
            octavo.moe(x, (x[:, :3] > 0).int(), x[:, :3], gate_up, down)]

graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    replayed = layer()
x.normal_(), weight.normal_()
graph.replay()
assert all(map(torch.equal, replayed, layer()))
"""


def test_the_first_call_can_be_captured():
    subprocess.run([sys.executable, "-c", FIRST_CALL_IN_A_GRAPH], check=True, timeout=120)


def test_work_is_ordered_on_a_side_stream_without_synchronising():
    weight = normals(256, 512, (128, 128), "cuda")
    source = torch.randn(5, 512, device="cuda")
    x = torch.zeros_like(source)
    want = octavo.linear(source, weight)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        octavo.linear(x, weight)  # Fills this stream's allocator pool: cudaMalloc may synchronise.
        torch.cuda._sleep(500_000_000)
        x.copy_(source)
        got = octavo.linear(x, weight)
        assert not stream.query()
    stream.synchronize()
    assert_same_bits(got, want)


def test_threads_on_their_own_streams_do_not_interfere():
    weight = normals(512, 4096, (128, 128), "cuda")
    inputs = [torch.randn(m, 4096, device="cuda") for m in (3, 3, 200, 200)]
    calls = [partial(octavo.linear, x, weight) for x in inputs]
    calls += [Layer(m, "cuda", hidden=4096).run for m in (1, 1, 200, 200)]
    wanted = [call() for call in calls]
    torch.cuda.synchronize()

    def work(call):
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            results = [call() for _ in range(200)]
        stream.synchronize()
        return results

    with ThreadPoolExecutor(len(calls)) as pool:
        for results, want in zip(pool.map(work, calls), wanted, strict=True):
            assert (torch.stack(results) == want).all()


def test_a_thread_that_has_never_touched_cuda():
    a, b = operands(3, 128, 256, "cuda")
    out = torch.empty(3, 128, device="cuda")
    with ThreadPoolExecutor(1) as pool:
        pool.submit(octavo.matmul, a, b, out=out).result()
    assert_exact(out, a, b)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_runs_on_the_tensors_device_and_restores_the_current_one():
    a, b = operands(3, 128, 256, "cuda:1")
    with torch.cuda.device(0):
        out = octavo.matmul(a, b)
        assert torch.cuda.current_device() == 0
    assert_exact(out, a, b)


def replayed(work):
    """In a graph, kernels follow each other closely enough to overlap."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = work()
    graph.replay()
    return result


@pytest.mark.parametrize(("m", "k"), [(4, 2048), (300, 2048), (4, 2040)])
def test_reads_what_the_kernel_just_before_wrote(m, k):
    x = torch.randn(m, k, device="cuda")
    weights = torch.randn(8, k, k, device="cuda") / k**0.5

    def chain(pause):
        # Each step's buffers are freed and then reused by the next, so stale values would show.
        y = x
        for weight in weights:
            a = octavo.quantize(y)
            pause()
            b = octavo.quantize(weight, (128, 128) if m > 4 else 128)
            pause()
            y = octavo.matmul(a, b, y[0], out_dtype=torch.float32)
            pause()
        return y

    assert_same_bits(replayed(lambda: chain(lambda: None)), chain(torch.cuda.synchronize))


@pytest.mark.parametrize("m", [4, 300])
def test_constant_weights_still_wait_for_the_activations(m):
    x = torch.randn(m, 2048, device="cuda")
    weights = [octavo.quantize(torch.randn(2048, 2048, device="cuda") / 45, (128, 128))] * 8

    def chain(constant):
        y = x
        for b in weights:
            a = octavo.quantize(y)
            y = octavo.matmul(a, b, y[0], out_dtype=torch.float32, constant_weights=constant)
        return y

    want = chain(False)
    assert_same_bits(replayed(lambda: chain(True)), want)


@pytest.mark.parametrize("input_format", [None, "none"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("m", [1, 300])
def test_linear_reads_weights_that_were_just_quantised(m, dtype, input_format):
    x = torch.randn(m, 4096, dtype=dtype, device="cuda")
    weights = torch.randn(4, 4096, 4096, device="cuda")

    def layers(pause):
        results = []
        for weight in weights:
            b = octavo.quantize(weight, (128, 128))
            pause()
            results.append(octavo.linear(x, b, input_format=input_format))
            del b  # The next weight takes its memory.
        return torch.stack(results)

    assert_same_bits(replayed(lambda: layers(lambda: None)), layers(torch.cuda.synchronize))


@over(KINDS, lambda row: row.inputs != torch.float16)
@pytest.mark.parametrize("m", [1, 3, 300])
def test_a_graph_of_layers_reads_what_each_wrote(m, row):
    """Each layer's input and bias come from the one before, and a replay follows new inputs."""
    dtype = torch.bfloat16 if row.is_quantized else row.inputs
    x = torch.randn(m, 2048, dtype=dtype, device="cuda")
    weights = [row.format.quantize(torch.randn(2048, 2048, device="cuda") / 45) for _ in range(2)]
    if row.is_quantized:
        weights = [released(each) or each for each in weights]
    input_format = row.permission if row.is_quantized else "none"

    def chain(pause):
        y = x
        for weight in weights * 4:
            y = octavo.linear(y, weight, y[0], input_format=input_format)
            pause()
        return y

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = chain(lambda: None)
    x.normal_()
    graph.replay()
    assert_same_bits(got, chain(torch.cuda.synchronize))


def test_constant_weights_that_have_to_be_copied():
    cases = [Product(1, 4096, 4096, "cuda") for _ in range(4)]
    strided = [replace(case.b, packed=case.b.packed.T.contiguous().T) for case in cases]
    multiply = partial(octavo.matmul, cases[0].a, constant_weights=True)
    results = replayed(lambda: [multiply(b) for b in strided])
    for got, case in zip(results, cases, strict=True):
        assert_same_bits(got, octavo.matmul(cases[0].a, case.b))


@pytest.mark.hopper
@over(KINDS, lambda row: row.is_tuned and not row.format.is_packed)
def test_every_plan_reads_weights_that_a_matmul_just_wrote(row):
    left, right = operands(256, 512, 4096, "cuda")
    # Bytes of bf16 read as codes: any bytes will do, as long as they are the new ones.
    written = octavo.matmul(left, right)
    case = Case(row, 70, 256, 1024, "cuda")
    case.b = replace(case.b, codes=written.view(case.b.codes.dtype))
    plans = extremes(case.plans())

    def run(plan):
        return plan.run(case.a, case.b, torch.empty(70, 256, device="cuda"))

    def rewrite_then_run(plan):
        written.zero_()
        octavo.matmul(left, right, out=written)
        return run(plan)

    wanted = [run(plan) for plan in plans]
    results = replayed(lambda: [rewrite_then_run(plan) for plan in plans])
    for plan, got, want in zip(plans, results, wanted, strict=True):
        assert want.isfinite().any()
        assert torch.equal(got.view(torch.int32), want.view(torch.int32)), plan.description
