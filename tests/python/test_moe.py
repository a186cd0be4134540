import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import octavo
from experts import STACKS, Layer
from octavo._grouped import grouped_arguments
from octavo._moe.call import Call, moe_arguments
from support import FLOATS, assert_same_bits, embed, rows_of

UNQUANTISED = (False, False)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("limit", [None, 0.5])
def test_matches_plain_pytorch(backend_device, dtype, limit):
    layer = Layer(37, backend_device, dtype=dtype)
    layer.assert_close(layer.run(limit=limit), limit=limit)


@pytest.mark.parametrize("stack", [None, *STACKS])
def test_none_multiplies_the_inputs_as_they_are(backend_device, stack):
    for dtype, hidden, width in [
        (torch.bfloat16, 256, 128),
        (torch.float16, 144, 272),
        (torch.float32, 256, 48),
        (torch.bfloat16, 67, 35),  # These fit no wide access.
    ]:
        layer = Layer(9, backend_device, hidden=hidden, width=width, dtype=dtype, stack=stack)
        got = layer.run(input_format="none", limit=1.0, first_expert=1)
        layer.assert_close(got, in_fp8=UNQUANTISED, limit=1.0, first_expert=1)


@pytest.mark.parametrize("stack", STACKS)
@pytest.mark.parametrize("input_format", [None, "fp8", "int8"])
def test_an_8_bit_format_is_a_permission(device, stack, input_format):
    layer = Layer(9, device, stack=stack)
    got = layer.run(input_format=input_format)
    format = STACKS[stack][0]
    if format == "int8" or (input_format or format) != "fp8":
        assert_same_bits(got, layer.run(input_format="none"))
    elif device == "cpu" and format == "fp8":
        layer.assert_close(got)
    else:  # Each product may take the faster type, and FP8 for both is the least accurate.
        exact = layer.expected(in_fp8=UNQUANTISED)
        assert (got - exact).norm() <= 1.1 * (layer.expected() - exact).norm()


def test_the_two_stacks_may_differ_in_format():
    layer = Layer(9, "cpu", stack="fp8-channel")
    layer.down = Layer(9, "cpu", stack="int8-channel").down
    layer.assert_close(layer.run(), in_fp8=(True, False))


@pytest.mark.parametrize("stack", STACKS)
def test_batch_invariant_tokens_keep_their_bits(device, stack):
    layer = Layer(1500 if device == "cuda" else 20, device, stack=stack)
    want = layer.run(batch_invariant=True)
    layer.x, layer.ids, layer.weights = layer.x[:1], layer.ids[:1], layer.weights[:1]
    assert_same_bits(layer.run(batch_invariant=True), want[:1])


@pytest.mark.gpu
@pytest.mark.parametrize("stack", STACKS)
@pytest.mark.parametrize("tokens", [1, 300])
def test_a_models_sizes_with_unquantised_inputs(stack, tokens):
    layer = Layer(tokens, "cuda", experts=10, choices=8, hidden=2048, width=768, stack=stack)
    layer.assert_close(layer.run(input_format="none"), in_fp8=UNQUANTISED)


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


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 16, 133, 1000])
def test_a_models_sizes(tokens):
    layer = Layer(tokens, "cuda", experts=40, choices=8, hidden=2048, width=768)
    got = layer.run()
    layer.assert_close(got)
    assert all(torch.equal(layer.run(), got) for _ in range(20))


def test_more_choices_than_one_batch_holds(device):
    layer = Layer(8301, device, experts=3, choices=8, hidden=16, width=16, dtype=torch.float32)
    got = layer.run(batch_invariant=True)
    layer.x, layer.ids, layer.weights = layer.x[-4300:], layer.ids[-4300:], layer.weights[-4300:]
    assert_same_bits(got[-4300:], layer.run(batch_invariant=True))


@pytest.mark.parametrize("stranger", [-1, 5, 2**32, -(2**63), 2**63 - 1])
def test_ids_of_no_local_expert_add_nothing(device, stranger):
    layer = Layer(9, device)
    layer.ids[::2, 1] = layer.ids[3] = stranger
    layer.weights[layer.ids == stranger] = layer.x[3] = math.nan
    got = layer.run()
    layer.assert_close(got)
    assert (got[3] == 0).all()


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


@pytest.mark.parametrize("stack", [None, "int8-channel"])
def test_leading_axes_and_strides(device, stack):
    layer = Layer(12, device, stack=stack)
    want = layer.run().view(3, 4, -1)
    layer.x, layer.ids, layer.weights = (
        embed(each, offset=1, gap=1, step=2).unflatten(0, (3, 4))
        for each in (layer.x, layer.ids, layer.weights)
    )
    assert_same_bits(layer.run(), want)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [2, 300])
@pytest.mark.parametrize("stack", [None, "fp8-channel", "int8-channel"])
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
    layers = [Layer(1, device, stack=stack) for stack in STACKS]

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
