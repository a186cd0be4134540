"""The MoE layer's gates, biases, routing, inputs and outputs."""

import math

import pytest
import torch

import octavo
from experts import GATES, Layer, halves_of, through
from octavo import Gate, QuantizedTensor
from support import FLOATS, GuardedOutput, assert_same_bits, embed, transposed

# One stack of each kind, with the `input_format` that it runs with.
KINDS = {
    "fp8": (None, None),
    "fp8-weight-only": ("fp8-128x128", "none"),
    "fp8-channel": ("fp8-channel", None),
    "int8": ("int8-channel", None),
    "int4": ("int4-128", None),
    "int4-by-fp8": ("int4-128", "fp8"),
    "mxfp4": ("mxfp4", None),
    "mxfp4-by-fp8": ("mxfp4", "fp8"),
    "nvfp4": ("nvfp4", None),
    "qserve": ("qserve-128", None),
}
ON_THE_CPU = ("fp8", "mxfp4")


@pytest.fixture(
    params=[
        *(pytest.param(("cpu", kind, [5]), id=f"cpu-{kind}") for kind in ON_THE_CPU),
        *(
            pytest.param(("cuda", kind, [1, 3, 16, 40, 300]), id=kind, marks=pytest.mark.gpu)
            for kind in KINDS
        ),
    ]
)
def layers(request):
    """A function that gives one layer with each size of batch in turn."""
    device, kind, batches = request.param
    stack, input_format = KINDS[kind]

    def each(dtype=torch.bfloat16, **options):
        layer = Layer(0, device, stack=stack, **options)
        layer.options["input_format"] = input_format
        for tokens in batches:
            layer.draw(tokens, dtype=dtype)
            yield layer

    return each


@pytest.mark.parametrize("gate", GATES)
def test_every_gate_on_every_back_end(backend_device, gate):
    for hidden, width, dtype in [(64, 96, torch.bfloat16), (67, 35, torch.float16)]:
        layer = Layer(
            5, backend_device, hidden=hidden, width=width, dtype=dtype, gate=gate, bias=dtype
        )
        layer.check()
        layer.check(input_format="none", weights_on_input=True, scale=2.5, combine=False)


def passing_through(gate, pairs, **options):
    """A layer whose products only move values: the gate's results for rows of 128 inputs."""
    width = 128 if gate.layout == "ungated" else 64
    eye = torch.eye(128, device=pairs.device)[None]
    # Both of a GPU's fused ways take these, and they are exact.
    gate_up, down = (octavo.quantize_weight(x, "mxfp4") for x in (eye, eye[..., :width]))
    routing = torch.zeros_like(pairs[:, :1], dtype=torch.int32), torch.ones_like(pairs[:, :1])
    options |= {"gate": gate, "input_format": "none", "out_dtype": torch.float32}
    return octavo.moe(pairs, *routing, gate_up, down, **options)[:, :width]


REAL_GATES = {
    "deepseek-v4": (Gate(), 10.0),
    "gpt-oss": (Gate("silu", "interleaved", alpha=1.702, up_offset=1.0), 7.0),
    "kimi-k3": (Gate(gate_cap=4.0, up_cap=25.0), None),
    "gemma-4": (Gate("gelu_tanh"), None),
    "nemotron-3": (Gate("relu2", "ungated"), None),
    "all-at-once": (Gate("gelu_tanh", "interleaved", 1.0, -0.5, 3.0, 5.0), 4.0),
}


@pytest.mark.parametrize("tokens", [16, 150])
@pytest.mark.parametrize("name", REAL_GATES)
def test_a_gate_value_by_value(backend_device, name, tokens):
    """A GPU may round the result to bf16 twice, and take a sigmoid that is good to 2^-10."""
    gate, limit = REAL_GATES[name]
    pairs = (torch.randn(tokens, 128) * 2).sinh().bfloat16().to(backend_device)
    want = through(gate, limit, pairs)
    inner, up = halves_of(gate, pairs.double().abs())
    size = (inner + (gate.gate_cap or 0)) * (up + (gate.up_cap or 0) + 1)
    if backend_device == "cpu":
        got, bound = passing_through(gate, pairs.float(), limit=limit), 1e-6 * (want.abs() + size)
    else:
        got, bound = passing_through(gate, pairs, limit=limit), 2**-7 * want.abs() + 2**-9 * size
    assert ((got - want).abs() <= bound).all()


@pytest.mark.parametrize("tokens", [2, 150])
@pytest.mark.parametrize("name", REAL_GATES)
def test_a_gate_does_not_hide_a_nan(device, name, tokens):
    gate, limit = REAL_GATES[name]
    pairs = torch.ones(tokens, 128, dtype=torch.bfloat16, device=device)
    pairs[0, 0] = math.nan
    got = passing_through(gate, pairs, limit=limit)
    assert got[0].isnan().all()
    assert got[1:].isfinite().all()


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_biases_of_any_type_and_strides_together_or_alone(layers, dtype):
    for layer in layers(gate="gpt-oss", bias=dtype):
        first, second = layer.options["gate_up_bias"], layer.options["down_bias"]
        layer.check()
        layer.check(gate_up_bias=None, down_bias=embed(second, offset=1, gap=1))
        layer.check(gate_up_bias=transposed(first), down_bias=None)


def test_experts_with_no_width_give_their_bias(device):
    Layer(3, device, width=0, bias=torch.float32).check(input_format="none")


@pytest.mark.parametrize("index", [torch.int32, torch.int64], ids=str)
def test_an_expert_map_has_any_order_and_any_strangers(layers, index):
    for layer in layers(bias=torch.bfloat16):
        table = [3, -1, 0, 5, 4, -7, 1, 2**31 - 1, 2, 3]
        expert_map = torch.tensor(table, dtype=index, device=layer.x.device)
        layer.ids = torch.randint(-1, 12, layer.ids.shape).to(layer.x.device)
        layer.ids[0, 0] = 8
        layer.check(expert_map=expert_map)
        layer.check(expert_map=expert_map.repeat_interleave(2)[::2], combine=False)


def test_weights_on_the_input_and_a_scale(layers):
    for layer in layers(bias=torch.bfloat16):
        layer.check(weights_on_input=True)
        layer.check(scale=2.5)
        layer.weights = layer.weights.half()
        layer.check(weights_on_input=True, scale=-0.75)


@pytest.mark.parametrize("dtype", FLOATS[:2], ids=str)
def test_uncombined_results_fill_their_output(layers, dtype):
    for layer in layers(dtype, bias=dtype):
        out = torch.full((*layer.ids.shape, 256), math.nan, dtype=dtype, device=layer.x.device)
        got = layer.check(combine=False, first_expert=1, scale=0.5, out=out)
        assert got is out
        assert (out[layer.ids == 0] == 0).all()


@pytest.mark.parametrize("dtype", FLOATS[:2], ids=str)
def test_an_output_of_any_type_and_strides(layers, dtype):
    for layer in layers(dtype):
        for out_dtype, layout in zip(
            FLOATS, [{"gap": 8}, {"offset": 1, "step": 2}, {}], strict=True
        ):
            layer.check(out_dtype=out_dtype)
            guarded = GuardedOutput(*layer.x.shape, out_dtype, layer.x.device, **layout)
            layer.check(out=guarded.view, out_dtype=out_dtype)
            guarded.assert_surroundings_untouched()


@pytest.mark.parametrize("dtype", FLOATS[:2], ids=str)
def test_in_place(layers, dtype):
    for layer in layers(dtype, hidden=1024):
        x, want = layer.x, layer.run()
        for alias in (lambda x: x, lambda x: x.view(x.shape)):
            layer.x = x.clone()
            layer.run(out=alias(layer.x))
            assert_same_bits(layer.x, want)


def test_in_place_where_leading_axes_do_not_merge(device):
    layer = Layer(12, device)
    layer.x, layer.ids, layer.weights = (
        each.unflatten(0, (3, 4)).transpose(0, 1) for each in (layer.x, layer.ids, layer.weights)
    )
    want = layer.run()
    assert layer.run(combine=False).shape == (4, 3, 3, 256)
    assert layer.run(out=layer.x) is layer.x
    assert_same_bits(layer.x, want)


@pytest.mark.parametrize("block", [128, None, (2, 64)], ids=str)
def test_inputs_that_are_quantised_already(layers, block):
    for layer in layers(bias=torch.float16):
        layer.x = octavo.quantize(layer.x, block, scale_layout="column_major")
        layer.check()
        layer.check(weights_on_input=True, first_expert=2, out_dtype=torch.float16)


@pytest.mark.parametrize(("hidden", "layout"), [(256, {}), (256, {"step": 2}), (67, {})])
def test_quantised_inputs_on_every_back_end(backend_device, hidden, layout):
    layer = Layer(9, backend_device, hidden=hidden)
    x = octavo.quantize(layer.x)
    layer.x = QuantizedTensor(embed(x.codes, **layout), x.scales, x.block)
    layer.check(first_expert=1)
    layer.check(input_format="none")


def with_every_option(device):
    layer = Layer(1, device, stack="mxfp4", gate="gpt-oss", bias=torch.bfloat16)
    fp8 = Layer(1, device)
    options = layer.options | {"expert_map": torch.tensor([4, 2, -1, 0, 1], device=device)}

    def block(x, ids, weights):
        operands = ids, weights, layer.gate_up, layer.down
        apart = octavo.moe(x, *operands, **options, combine=False, out_dtype=torch.float32)
        other = octavo.moe(x, *operands, **options, scale=2.5, out=torch.empty_like(x))
        coded = octavo.moe(octavo.quantize(x), ids, weights, fp8.gate_up, fp8.down)
        same = octavo.moe(x, *operands, **options, weights_on_input=True, out=x)
        return apart, other, coded, same * 2, x

    def arguments_for(tokens):
        layer.draw(tokens)
        return layer.x, layer.ids, layer.weights

    return block, arguments_for


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.gpu)])
def test_every_option_compiles_once_with_m_dynamic(backend):
    block, arguments_for = with_every_option("cuda" if backend == "inductor" else "cpu")
    torch.compiler.reset()
    compiled = torch.compile(block, fullgraph=True, dynamic=True, backend=backend)
    for turn, tokens in enumerate([7, 18]):
        arguments = arguments_for(tokens)
        copies = [each.clone() for each in arguments]
        with torch.compiler.set_stance("fail_on_recompile" if turn else "default"):
            results = compiled(*copies)
        for got, want in zip(
            (*results, copies[0]), (*block(*arguments), arguments[0]), strict=True
        ):
            assert_same_bits(got, want)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [2, 300])
def test_a_graph_with_every_option_follows_new_inputs(tokens):
    block, arguments_for = with_every_option("cuda")
    arguments, graph = arguments_for(tokens), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = block(*arguments)
    for _ in range(3):
        fresh = arguments_for(tokens)
        for each, new in zip(arguments, fresh, strict=True):
            each.copy_(new)
        graph.replay()
        for got, want in zip(results, block(*fresh), strict=True):
            assert_same_bits(got, want)
