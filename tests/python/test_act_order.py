"""4-bit weights whose columns are reordered: act-order, uneven groups and groups of odd sizes."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import octavo
from experts import LAYOUTS, Grouped, Layer, Unquantised
from formats import FOUR_BIT, Data, FourBit
from support import (
    assert_same_bits,
    four_bit_values,
    integers,
    rebuilt,
    values,
)

UNQUANTISED = (False, False)


def shuffled(weight, is_shared=False):
    """The same codes and scales, with the columns dealt among the groups at random."""
    *stack, _, k = weight.shape
    keys = torch.rand(*([] if is_shared else stack), k, device=weight.device)
    return rebuilt(weight, g_idx=keys.argsort() // weight.block[1])


def shuffled_layer(tokens, device, **options):
    layer = Layer(tokens, device, stack="int4-32", **options)
    layer.gate_up, layer.down = shuffled(layer.gate_up), shuffled(layer.down)
    return layer


@given(
    format=st.sampled_from(
        [*FOUR_BIT, *(FourBit("int4", size, torch.half) for size in (1, 24, 48))]
    ),
    k=st.integers(1, 400),
    order=st.sampled_from(["none", "even", "uneven"]),
    dtype=st.sampled_from([torch.bfloat16, torch.float16]),
)
def test_any_order_is_exact_and_comes_back(backend_device, format, k, order, dtype):
    parts = format.draw_parts((19, k), backend_device)
    if order == "even":
        parts["g_idx"] = torch.randperm(k, device=backend_device) // parts["block"][1]
    elif order == "uneven":  # Early groups are long, and some late ones are empty.
        groups = parts["scales"].shape[1]
        parts["g_idx"] = (torch.rand(k, device=backend_device) ** 3 * groups).int()
        parts["g_idx"][0] = groups - 1
    weight = octavo.Weight(**parts)
    x = torch.randint(-7, 8, (2, 3, k), device=backend_device).to(dtype)
    want = four_bit_values(**parts)
    assert torch.equal(octavo.linear(x, weight, out_dtype=torch.float32), x.double() @ want.T)
    assert torch.equal(octavo.dequantize(weight), want)
    assert "slow" not in octavo.explain_matmul(x, weight)
    for name in ("codes", "scales", "zeros", "g_idx"):
        if parts[name] is not None:
            assert torch.equal(getattr(weight, name).double(), parts[name].double()), name


@pytest.mark.parametrize(
    ("sizes", "held"),
    [([128] * 4, (512, 128)), ([128, 128, 64], (320, 128)), ([60, 90, 30], (192, 32))],
)
def test_groups_are_padded_only_where_they_have_to_be(sizes, held):
    g_idx = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes)).flip(0)
    codes = torch.zeros(1, len(g_idx) // 2, dtype=torch.uint8)
    weight = octavo.Weight("int4", codes, torch.ones(1, len(sizes)), 128, g_idx=g_idx)
    assert (weight.repacked.layout.native_cols, weight.repacked.layout.native_group_size) == held


def test_groups_that_lie_in_order_need_no_gather():
    weight = octavo.quantize_weight(torch.randn(8, 200), "int4")
    for g_idx in (torch.arange(200) // 32, torch.zeros(200).int(), torch.full((200,), -1)):
        same = rebuilt(weight, g_idx=g_idx)
        assert same.repacked.sources is None
        assert torch.equal(same.g_idx, g_idx)
        assert_same_bits(octavo.dequantize(same), octavo.dequantize(weight))


def test_fp8_inputs(backend_device):
    weight = shuffled(FOUR_BIT[0].draw(40, 300, backend_device, Data.EXACT))
    a = integers(5, 300, (1, 300), backend_device)
    got = octavo.matmul(a, weight, out_dtype=torch.float32)
    assert torch.equal(got, values(a) @ values(weight).T)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_expert_has_its_own_order(backend_device, layout):
    counts = [0, 3, 130, 0, 1, 0]
    case = Unquantised(counts, 24, 200, backend_device, "int4-32", layout)
    plain = case.b
    for is_shared in (False, True):
        case.b = shuffled(plain, is_shared)
        case.assert_exact(case.run())
    quantized = Grouped(counts, 24, 200, backend_device, layout, (1, 200))
    quantized.b = rebuilt(plain, g_idx=torch.randint(7, (6, 200), device=backend_device))
    quantized.assert_exact(quantized.run())


@pytest.mark.gpu
@pytest.mark.parametrize("layout", LAYOUTS)
def test_wild_groups_stay_within_the_buffers(layout):
    case = Unquantised([2, 0, 5], 24, 128, "cuda", "int4-32", layout)
    case.b = shuffled(case.b)
    for each in case.groups.values():
        each.random_(-(2**31), 2**31)
    case.run()
    torch.cuda.synchronize()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_moe(backend_device, dtype):
    layer = shuffled_layer(9, backend_device, hidden=200, width=72, dtype=dtype)
    for options in ({}, {"limit": 1.0, "first_expert": 1}):
        layer.assert_close(layer.run(**options), in_fp8=UNQUANTISED, **options)


@pytest.mark.parametrize(("tokens", "choices"), [(0, 3), (4, 0)])
def test_moe_with_nothing_to_do(device, tokens, choices):
    layer = shuffled_layer(tokens, device, choices=choices)
    assert torch.equal(layer.run(batch_invariant=True), torch.zeros_like(layer.x))


def test_batch_invariant_tokens_keep_their_bits(device):
    layer = shuffled_layer(300, device, choices=5, width=72, dtype=torch.float32)
    want = layer.run(batch_invariant=True)
    layer.x, layer.ids, layer.weights = layer.x[-1:], layer.ids[-1:], layer.weights[-1:]
    assert_same_bits(layer.run(batch_invariant=True), want[-1:])


def test_results_need_no_gradient():
    layer = shuffled_layer(3, "cpu")
    layer.x.requires_grad_(), layer.weights.requires_grad_()
    assert not layer.run().requires_grad


def test_bad_arguments_are_named():
    layer = shuffled_layer(4, "cpu")
    good = {"x": layer.x, "expert_ids": layer.ids, "expert_weights": layer.weights}
    good |= {"gate_up": layer.gate_up, "down": layer.down}
    for name, value in [
        ("x", layer.x.double()),
        ("expert_ids", layer.ids[1:]),
        ("expert_ids", layer.weights),
        ("expert_weights", layer.weights[:, 1:]),
        ("gate_up", layer.down),
        ("down", layer.down.to("meta")),
        ("limit", 0),
        ("first_expert", -1),
        ("max_sms", -1),
    ]:
        with pytest.raises(ValueError, match=rf"^{name}\S*: expected"):
            octavo.moe(**good | {name: value})
    stack = rebuilt(layer.gate_up, g_idx=torch.randint(8, (5, 256)))  # Its groups are padded.
    five = torch.zeros(5, dtype=torch.int32)
    for name, groups in [
        ("offsets", {"offsets": five[:3]}),
        ("offsets", {"offsets": five.float()}),
        ("row_ids", {"row_ids": five}),
        ("starts", {"starts": five[:3], "counts": five}),
        ("a", {"counts": five}),
    ]:
        with pytest.raises(ValueError, match=f"^{name}: expected"):
            octavo.grouped_matmul(layer.x, stack, **groups)


def _block(device):
    layer = shuffled_layer(1, device)
    matrix = shuffled(octavo.quantize_weight(torch.randn(40, 256, device=device), "int4"))

    def block(x, ids, weights, offsets):
        return [
            octavo.linear(x, matrix),
            octavo.grouped_matmul(x, layer.gate_up, offsets=offsets),
            octavo.moe(x, ids, weights, layer.gate_up, layer.down),
        ]

    def arguments_for(m):
        other = Layer(m, device)
        offsets = torch.tensor([1, 1, 2, m - 2, m], device=device)
        return other.x, other.ids, other.weights, offsets

    return block, arguments_for


def test_compiles_once_with_m_dynamic(device):
    block, arguments_for = _block(device)
    torch.compiler.reset()
    compiled = torch.compile(block, fullgraph=True, dynamic=True, backend="aot_eager")
    for turn, m in enumerate([7, 18]):
        arguments = arguments_for(m)
        with torch.compiler.set_stance("fail_on_recompile" if turn else "default"):
            results = compiled(*arguments)
        for got, want in zip(results, block(*arguments), strict=True):
            assert_same_bits(got, want)


@pytest.mark.gpu
def test_a_graph_follows_new_inputs_and_routing():
    block, arguments_for = _block("cuda")
    arguments, graph = arguments_for(9), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = block(*arguments)
    for each, new in zip(arguments, arguments_for(9), strict=True):
        each.copy_(new)
    arguments[-1][0] = 0
    graph.replay()
    for got, want in zip(results, block(*arguments), strict=True):
        assert_same_bits(got, want)
