"""The pass that gives Octavo the norm before a linear layer."""

from collections import Counter

import pytest
import torch

pytest.importorskip("vllm", reason="`make test-serving` installs vLLM")

import octavo
from served import TOKENS, distance, reference
from vllm_workers import serve, serve_compiled

# isort: split
from torch._inductor import config as inductor_config
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from vllm.compilation.passes.pass_manager import PostGradPassManager

from octavo._engines.vllm.fusion import NormFusion

WIDTH = 256
rms_norm, fused_add_rms_norm = torch.ops.vllm_ir.rms_norm, torch.ops.vllm_ir.fused_add_rms_norm


def with_counts(function, *arguments):
    """Its result, and how often each operator ran, in the call after the one that compiles."""
    function(*arguments)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        result = function(*arguments)
    return result, Counter(event.name for event in profiler.events())


@pytest.mark.parametrize(
    ("kind", "name", "implementation", "norms"),
    [("llama", "fp8-channel", "transformers", 4), ("qwen3_moe", "fp8", "vllm", 2)],
)
def test_vllms_compiler_runs_it(
    checkpoint, kind, name, implementation, norms, monkeypatch, tmp_path
):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path))
    folder = checkpoint(name, kind=kind)
    got, counts = with_counts(serve_compiled(folder, model_impl=implementation).logits)
    assert counts["octavo::rms_norm_quantize"] == counts["octavo::matmul"] == norms
    assert distance(got, reference(folder)(TOKENS[None]).logits[0].detach()) < 0.1


def test_it_is_added_only_where_octavo_is_on(checkpoint):
    for setting in (True, False):
        served, manager = serve(checkpoint("fp8-channel"), setting=setting), PostGradPassManager()
        manager.configure(served.config)
        assert any(isinstance(each, NormFusion) for each in manager.passes) == setting


def alone(x, residual, gains, linear):
    return [linear(rms_norm(x, gains, 1e-6))]


def adding(x, residual, gains, linear):
    normed, total = fused_add_rms_norm(x, residual, gains, 1e-6)
    return [linear(normed), total]


def after_a_sum(x, residual, gains, linear):
    total = residual[None] + x[None]
    return [linear(rms_norm(total, gains, 1e-6).view(-1, WIDTH)), total]


def with_a_term_needed_later(x, residual, gains, linear):
    branch = x.flip(0)
    return [linear(rms_norm(residual + branch, gains, 1e-6)), branch]


def of_twice_one_term(x, residual, gains, linear):
    branch = x.flip(0)
    return [linear(rms_norm(branch + branch, gains, 1e-6))]


def after_a_broadcast(x, residual, gains, linear):
    return [linear(rms_norm(x + residual[0], gains, 1e-6))]


def after_a_scaled_sum(x, residual, gains, linear):
    return [linear(rms_norm(torch.add(x, residual, alpha=-3), gains, 1e-6))]


def read_twice(x, residual, gains, linear):
    normed = rms_norm(x, gains, 1e-6)
    return [linear(normed), normed]


def of_each_head(x, residual, gains, linear):
    return [linear(rms_norm(x.view(-1, 2, 128), gains[:128], 1e-6).view(-1, WIDTH))]


def over_a_part(x, residual, gains, linear):
    return [linear(rms_norm(x, gains, 1e-6, 8))]


def without_gains(x, residual, gains, linear):
    return [linear(rms_norm(x, None, 1e-6))]


def fusions(layer, weight, input_format="fp8", dtype=torch.bfloat16):
    """Checks that the compiled layer agrees with the plain one, and leaves its inputs alone."""
    bias, passes = torch.randn(weight.shape[0]).to(dtype), []

    def run(*inputs):
        return layer(*inputs, lambda x: octavo.linear(x, weight, bias, input_format=input_format))

    def fuse(graph):
        NormFusion()(graph)
        passes.append(graph.find_nodes(op="call_function", target=torch.ops.octavo.matmul.default))

    torch.compiler.reset()
    inputs = [*torch.randn(2, 9, WIDTH).to(dtype), torch.randn(WIDTH).to(dtype)]
    copies = [each.clone() for each in inputs]
    torch._dynamo.mark_dynamic(copies[0], 0), torch._dynamo.mark_dynamic(copies[1], 0)
    with inductor_config.patch(post_grad_custom_post_pass=fuse, force_disable_caches=True):
        (got, *others), (want, *wanted) = torch.compile(run, fullgraph=True)(*copies), run(*inputs)
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    assert distance(got.float(), want.float()) < 0.03  # A few inputs round to another code.
    assert all(map(torch.equal, [*others, *copies], [*wanted, *inputs]))
    return len(passes[0])


def weight_in(format, **options):
    return octavo.quantize_weight(torch.randn(48, WIDTH), format, **options)


@pytest.mark.parametrize(
    "layer",
    [
        alone, adding, after_a_sum, with_a_term_needed_later, of_twice_one_term, after_a_broadcast,
        after_a_scaled_sum,
    ],
)  # fmt: skip
def test_it_takes_a_norm(layer):
    assert fusions(layer, weight_in("fp8")) == 1


def test_it_keeps_fp16_and_blocks():
    assert fusions(adding, weight_in("fp8", group_size=(128, 128)), dtype=torch.float16) == 1


@pytest.mark.parametrize("layer", [read_twice, of_each_head, over_a_part, without_gains])
def test_it_leaves_other_norms(layer):
    assert fusions(layer, weight_in("fp8")) == 0


@pytest.mark.parametrize(
    ("format", "options", "input_format"),
    [("fp8", {}, "none"), ("fp8", {"group_size": (32, 32)}, "fp8"), ("int4", {}, "fp8")],
)
def test_it_leaves_layers_that_may_want_16_bit_inputs(format, options, input_format):
    assert fusions(alone, weight_in(format, **options), input_format) == 0


@pytest.mark.parametrize("backend", ["sm80", "sm90"])
def test_on_a_gpu_it_needs_sm90(backend, monkeypatch):
    monkeypatch.setattr(torch.ops.octavo, "backend", lambda _: backend)

    def run(x, gains, codes, scales):
        weight = octavo.Weight("fp8", codes, scales, (1, WIDTH), check=False)
        return octavo.linear(rms_norm(x, gains, 1e-6), weight, input_format="fp8")

    weight = weight_in("fp8")
    with FakeTensorMode():
        parts = (weight.codes, weight.scales)
        inputs = [torch.empty(shape, device="cuda").bfloat16() for shape in ((9, WIDTH), WIDTH)]
        inputs += [torch.empty(each.shape, dtype=each.dtype, device="cuda") for each in parts]
        NormFusion()(graph := make_fx(run)(*inputs).graph)
    assert ("octavo.matmul" in str(graph)) == (backend == "sm90")
