"""The MoE layer in every format. test_moe_options.py has its gates and its other options."""

import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.cuda.green_contexts import GreenContext

import octavo
from experts import GATES, QSERVE_STACKS, STACKS, Layer, may_quantize
from octavo._grouped import grouped_arguments
from octavo._int4.weight import int4_expert
from octavo._moe.call import Call, moe_arguments
from support import FLOATS, assert_same_bits, embed, rows_of

EVERY_STACK = [None, *STACKS, *QSERVE_STACKS]


@pytest.mark.parametrize("dtype", FLOATS)
def test_matches_float64(backend_device, dtype):
    Layer(37, backend_device, dtype=dtype).check()


@pytest.mark.parametrize("stack", EVERY_STACK)
def test_none_multiplies_the_inputs_as_they_are(backend_device, stack):
    for dtype, hidden, width in [
        (torch.bfloat16, 256, 128),
        (torch.float16, 144, 272),
        (torch.float32, 256, 48),
        (torch.bfloat16, 67, 35),  # These fit no wide access.
    ]:
        layer = Layer(9, backend_device, hidden=hidden, width=width, dtype=dtype, stack=stack)
        layer.check(input_format="none", limit=1.0, first_expert=1)


@pytest.mark.parametrize("stack", EVERY_STACK[1:])
def test_an_8_bit_format_is_a_permission(device, stack):
    layer = Layer(9, device, stack=stack)
    plain = layer.run(input_format="none")
    for input_format in (None, "fp8", "int8"):
        got = layer.check(input_format=input_format)
        if not may_quantize(layer.down, input_format):
            assert_same_bits(got, plain)
        elif device == "cpu":  # It always uses one.
            assert not torch.equal(got, plain)


@pytest.mark.parametrize(
    ("first", "second"),
    [("fp8-channel", "int8-channel"), ("mxfp4", "fp8-128x128"), ("int4-32", "qserve-128")],
)
def test_the_two_stacks_may_differ_in_format(device, first, second):
    layer = Layer(9, device, stack=first)
    layer.down = Layer(9, device, stack=second).down
    layer.check()


@pytest.mark.parametrize("stack", EVERY_STACK)
def test_batch_invariant_tokens_keep_their_bits(device, stack):
    layer = Layer(
        1500 if device == "cuda" else 20, device, stack=stack, gate="gpt-oss", bias=FLOATS[0]
    )
    formats = [None, "fp8"] if device == "cuda" else [None]
    wants = [layer.run(batch_invariant=True, input_format=each) for each in formats]
    for tokens in (300, 40, 16, 3, 1):
        layer.keep(slice(-tokens, None))
        for each, want in zip(formats, wants, strict=True):
            assert_same_bits(layer.run(batch_invariant=True, input_format=each), want[-tokens:])


SHAPES = [(2880, 704), (256, 96), (704, 2880), (67, 35), (512, 256), (144, 272), (1024, 352)]


@pytest.mark.usefixtures("gpu_backend")
@pytest.mark.parametrize(
    ("stack", "gate", "shape"),
    [
        (*pair, shape)
        for pair, shape in zip(itertools.product(EVERY_STACK, GATES), itertools.cycle(SHAPES))
    ],
    ids=str,
)
def test_every_format_and_gate_at_every_size_of_batch(stack, gate, shape):
    bias = torch.bfloat16 if gate in ("gpt-oss", "relu2") else None
    layer = Layer(0, "cuda", hidden=shape[0], width=shape[1], stack=stack, gate=gate, bias=bias)
    formats = [each for each in (None, "fp8") if may_quantize(layer.down, each)][:1]
    for tokens, dtype in itertools.product([1, 3, 16, 40, 300], FLOATS[:2]):
        layer.draw(tokens, dtype=dtype)
        for input_format in ("none", *formats):
            got = layer.check(input_format=input_format)
            assert_same_bits(layer.run(input_format=input_format), got)


@pytest.mark.gpu
@pytest.mark.parametrize("stack", EVERY_STACK)
def test_a_models_sizes(stack):
    layer = Layer(0, "cuda", experts=24, hidden=2048, width=768, stack=stack)
    for tokens in (1, 16, 133, 1000):
        layer.draw(tokens, choices=8)
        got = layer.check()
        assert all(torch.equal(layer.run(), got) for _ in range(10))
    layer.ids[:, ::2] = 7  # One expert has half the rows, and most have none.
    layer.ids[:, 1::2] %= 3
    layer.check()


@pytest.mark.hopper
@pytest.mark.parametrize("max_sms", [None, 1, 9])
@pytest.mark.parametrize("stack", [None, "mxfp4"])
def test_more_slabs_of_products_than_there_are_buffers(stack, max_sms):
    layer = Layer(8000, "cuda", experts=40, choices=8, hidden=1808, width=32, stack=stack)
    assert layer.way() == "tiled"
    assert_same_bits(layer.run(max_sms=max_sms), layer.check())


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [3, 700])
@pytest.mark.parametrize("stack", [None, "int4-32"])
def test_layers_on_several_streams_share_the_gpu(stack, tokens):
    """Each gets some SMs at a time, in a workspace that holds the others' leavings."""
    layers = [Layer(tokens + i, "cuda", experts=30, hidden=1024, stack=stack) for i in range(3)]
    wants = [layer.check() for layer in layers]
    streams, results = [torch.cuda.Stream() for _ in layers], []
    torch.cuda.synchronize()
    for turn in range(30):
        with torch.cuda.stream(streams[turn % 3]):
            torch.cuda._sleep(1_000_000 if turn < 3 else 1000)
            torch.full((4_000_000,), turn - 1, dtype=torch.int32, device="cuda")
            results.append(layers[turn // 3 % 3].run())
    torch.cuda.synchronize()
    for turn, got in enumerate(results):
        assert_same_bits(got, wants[turn // 3 % 3])


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 7, 700])
@pytest.mark.parametrize("stack", [None, "int4-32"])
def test_it_ends_where_most_of_its_blocks_cannot_start(stack, tokens):
    """As under MPS's limit on threads, the plan is for all SMs and the kernel gets a few."""
    layer = Layer(tokens, "cuda", experts=30, hidden=1024, stack=stack)
    want = layer.check()
    torch.cuda.synchronize()
    context = GreenContext.create(num_sms=8, device_id=0)
    with torch.cuda.stream(stream := context.Stream()):
        got = layer.run()
    stream.synchronize()
    assert_same_bits(got, want)


@pytest.mark.parametrize("stack", QSERVE_STACKS)
@pytest.mark.parametrize(("hidden", "width"), [(256, 128), (200, 72)])
def test_qserves_experts_are_its_linear_layers(backend_device, stack, hidden, width):
    """Integer sums are exact, so only the last sum's order is free."""
    layer = Layer(7, backend_device, hidden=hidden, width=width, stack=stack, dtype=torch.float32)
    want = torch.zeros_like(layer.x)
    for expert in range(5):
        gate_up, down = (int4_expert(each, expert) for each in (layer.gate_up, layer.down))
        hidden_rows = octavo.silu_mul_quantize_int8(octavo.linear(layer.x, gate_up), sums=True)
        weights = layer.weights.where(layer.ids == expert, 0).sum(1, keepdim=True)
        want += weights * octavo.matmul(hidden_rows, down, out_dtype=torch.float32)
    torch.testing.assert_close(layer.run(), want)


@given(
    tokens=st.integers(0, 40),
    experts=st.integers(1, 40),
    choices=st.integers(1, 10),
    hidden=st.sampled_from([128, 272, 100, 67]),
    width=st.sampled_from([128, 96, 192, 35]),
    block=st.sampled_from([(128, 128), (32, 32), (1, None), (48, 100)]),
    dtype=st.sampled_from(FLOATS),
    index=st.sampled_from([torch.int32, torch.int64]),
)
def test_on_a_cpu_it_is_exactly_its_steps(
    cpu_isa, tokens, experts, choices, hidden, width, block, dtype, index
):
    """One choice at a time through the public steps, which have tests of their own."""
    sizes = {"experts": experts, "choices": choices, "hidden": hidden, "width": width}
    layer = Layer(tokens, "cpu", **sizes, block=block, dtype=dtype)
    layer.ids = layer.ids.to(index)
    layer.weights = torch.exp2(torch.randint_like(layer.weights, -3, 2)).half()  # Exact products.
    options = {
        "batch_invariant": True,
        "out_dtype": torch.float32 if dtype == torch.float16 else dtype,
    }
    want = torch.zeros_like(layer.x, dtype=torch.float32)
    for choice in range(choices):
        for expert in layer.ids[:, choice].unique().tolist():
            chosen = layer.ids[:, choice] == expert
            gate_up = octavo.linear(layer.x[chosen], rows_of(layer.gate_up, expert), **options)
            activations = octavo.silu_mul_quantize(gate_up, layer.down.block[1])
            rows = octavo.matmul(activations, rows_of(layer.down, expert), **options)
            want[chosen] += rows.float() * layer.weights[chosen, choice, None]
    assert_same_bits(layer.run(batch_invariant=True), want.to(layer.x.dtype))


@pytest.mark.parametrize("combine", [True, False])
def test_more_choices_than_one_batch_holds(device, combine):
    layer = Layer(8301, device, experts=3, choices=8, hidden=16, width=16, dtype=torch.float32)
    out = layer.x.clone() if combine else None
    operands = layer.x if out is None else out, layer.ids, layer.weights, layer.gate_up, layer.down
    got = octavo.moe(*operands, out=out, combine=combine, batch_invariant=True)
    layer.keep(slice(-4300, None))
    assert_same_bits(got[-4300:], layer.run(combine=combine, batch_invariant=True))


@pytest.mark.parametrize("stranger", [-1, 5, 2**32, -(2**63), 2**63 - 1])
def test_ids_of_no_local_expert_add_nothing(device, stranger):
    layer = Layer(9, device, bias=torch.float32)
    layer.ids[::2, 1] = layer.ids[3] = stranger
    layer.weights[layer.ids == stranger] = layer.x[3] = math.nan
    assert (layer.check()[3] == 0).all()
    assert (layer.check(weights_on_input=True, combine=False)[3] == 0).all()


def test_an_expert_chosen_twice_adds_twice(device):
    layer = Layer(4, device, choices=1)
    once = layer.run(batch_invariant=True)
    layer.ids, layer.weights = layer.ids.expand(4, 2), layer.weights.expand(4, 2)
    assert_same_bits(layer.run(batch_invariant=True), 2 * once)


def test_expert_parallel_shards_add_up_to_the_whole(device):
    layer = Layer(20, device, experts=6, dtype=torch.float32)
    routing = (layer.x, layer.ids, layer.weights)

    def shard(first):
        local = (rows_of(each, slice(first, first + 2)) for each in (layer.gate_up, layer.down))
        return octavo.moe(*routing, *local, first_expert=first, batch_invariant=True)

    torch.testing.assert_close(shard(0) + shard(2) + shard(4), layer.run(batch_invariant=True))


@pytest.mark.parametrize("empty", ["experts", "choices", "hidden", "width"])
@pytest.mark.parametrize("stack", [None, "int8-channel"])
def test_an_empty_layer_gives_zeros(device, empty, stack):
    layer = Layer(3, device, stack=stack, **{empty: 0})
    assert_same_bits(layer.run(), torch.zeros_like(layer.x))


@pytest.mark.parametrize("stack", QSERVE_STACKS)
def test_qserves_experts_with_nothing_to_do(device, stack):
    for empty in ({"tokens": 0}, {"choices": 0}, {"width": 0}):
        layer = Layer(**{"tokens": 3} | empty, device=device, stack=stack)
        assert torch.equal(layer.run(), torch.zeros_like(layer.x))


@pytest.mark.parametrize("stack", [None, "int8-channel"])
def test_leading_axes_and_strides(device, stack):
    layer = Layer(12, device, stack=stack)
    operands = (
        embed(each, offset=1, gap=1, step=2).unflatten(0, (3, 4))
        for each in (layer.x, layer.ids, layer.weights)
    )
    got = octavo.moe(*operands, layer.gate_up, layer.down)
    assert got.shape == (3, 4, 256)
    layer.assert_close(got.flatten(0, 1))


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [2, 300])
@pytest.mark.parametrize(
    "stack", [None, "fp8-channel", "int8-channel", "int4-128", "mxfp4", "qserve-128"]
)
def test_a_graph_follows_new_routing(tokens, stack):
    layer = Layer(tokens, "cuda", experts=9, hidden=2048, width=256, stack=stack)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        first = layer.run()
        second = octavo.moe(first, layer.ids, layer.weights, layer.gate_up, layer.down)
    for lowest, highest in [(0, 9), (3, 4), (-5, 0), (-2, 12)]:
        layer.ids.random_(lowest, highest)
        layer.x.normal_()
        graph.replay()
        assert_same_bits(first, layer.run())
        torch.cuda.synchronize()
        assert_same_bits(
            second, octavo.moe(first, layer.ids, layer.weights, layer.gate_up, layer.down)
        )


def test_every_format_compiles_once_with_m_dynamic(device):
    layers = [Layer(1, device, stack=stack) for stack in (*STACKS, *QSERVE_STACKS)]

    def block(x, ids, weights, offsets):
        results = []
        for each in layers:
            experts = (each.gate_up, each.down)
            results.append(octavo.moe(x, ids, weights, *experts))
            results.append(octavo.moe(x, ids, weights, *experts, input_format="none"))
            results.append(octavo.grouped_matmul(x, each.gate_up, offsets=offsets))
        return results

    torch.compiler.reset()
    compiled = torch.compile(block, fullgraph=True, dynamic=True, backend="aot_eager")
    for turn, m in enumerate([7, 18]):
        layer = Layer(m, device, dtype=torch.float16)
        offsets = torch.tensor([1, 1, 2, 4, m], device=device)
        arguments = (layer.x, layer.ids, layer.weights, offsets)
        with torch.compiler.set_stance("fail_on_recompile" if turn else "default"):
            results = compiled(*arguments)
        for got, want in zip(results, block(*arguments), strict=True):
            assert_same_bits(got, want)


def test_opcheck_with_unquantised_inputs(device):
    layer = Layer(5, device, dtype=torch.float16, stack="int8-channel")
    call = Call(layer.x, layer.ids, layer.weights, layer.gate_up, layer.down, input_format="none")
    torch.library.opcheck(torch.ops.octavo.moe, (*moe_arguments(call), None))
    operands = grouped_arguments(layer.x, layer.gate_up)
    groups = (None, None, torch.tensor([0, 2, 2, 3, 5], device=device), None)
    torch.library.opcheck(torch.ops.octavo.grouped_matmul, (*operands, None, *groups))
    out = torch.zeros_like(layer.x)
    torch.library.opcheck(torch.ops.octavo.grouped_matmul_out, (*operands, out, *groups))
