import copy
import math
from functools import partial

import pytest
import torch
from torch.nn import functional

import octavo
from octavo.nn import Fp8Experts, Fp8Linear, W4A8Linear
from support import FP8, assert_same_bits


def experts(device="cpu", gated=True, **options):
    gate_up, down = torch.randn(4, (1 + gated) * 64, 200) / 14, torch.randn(4, 200, 64) / 8
    weights = (octavo.quantize(each.to(device), (128, 128)) for each in (gate_up, down))
    return Fp8Experts.from_quantized(*weights, **options)


def routing(device):
    ids = torch.tensor([[0, 3], [2, 2], [-1, 1], [4, 9], [1, 0]], device=device)
    return ids, torch.rand(5, 2, device=device)


def gelu_gate(gate_up):
    gate, up = gate_up.chunk(2, -1)
    return functional.gelu(gate) * up


KINDS = {
    "fp8": (lambda: Fp8Linear.from_linear(torch.nn.Linear(200, 72)), partial(Fp8Linear, 200, 72)),
    "w4a8": (
        lambda: W4A8Linear.from_linear(torch.nn.Linear(200, 72)),
        partial(W4A8Linear, 200, 72),
    ),
    "per_channel": (
        lambda: W4A8Linear.from_linear(torch.nn.Linear(200, 72, bias=False), None),
        partial(W4A8Linear, 200, 72, False, group_size=None),
    ),
    "experts": (experts, partial(Fp8Experts, 4, 200, 64)),
    "gelu_experts": (
        partial(experts, activation=gelu_gate),
        partial(Fp8Experts, 4, 200, 64, activation=gelu_gate),
    ),
}
each_kind = pytest.mark.parametrize("kind", KINDS)


def inputs_for(layer, device, dtype=torch.float32):
    x = torch.randn(5, 200, device=device, dtype=dtype)
    return (x, *routing(device)) if isinstance(layer, Fp8Experts) else (x,)


def test_state_dicts_have_the_published_names():
    names = {kind: set(make().state_dict()) for kind, (make, _) in KINDS.items()}
    assert names["fp8"] == {"weight", "weight_scale_inv", "bias"}
    assert names["w4a8"] == {"qweight", "s1_scales", "s2_scales", "s2_zeros", "bias"}
    assert names["per_channel"] == {"qweight", "s1_scales", "s1_szeros"}
    assert names["experts"] == {
        name + end for name in ("gate_up_proj", "down_proj") for end in ("", "_scale_inv")
    }


@pytest.mark.parametrize(("kind", "error"), [(Fp8Linear, 0.045), (W4A8Linear, 0.11)])
def test_a_linear_layer_stays_near_its_original(device, kind, error):
    original, x = torch.nn.Linear(200, 72, device=device), torch.randn(3, 4, 200, device=device)
    got, want = kind.from_linear(original)(x), original(x).detach()
    assert (got - want).norm() < error * want.norm()


@each_kind
@pytest.mark.parametrize("assign", [False, True])
def test_a_blank_layer_loads_a_state_dict(device, kind, assign):
    make, blank = KINDS[kind]
    layer, loaded = make().to(device), blank(device="meta" if assign else device)
    loaded.load_state_dict(layer.state_dict(), assign=assign)
    inputs = inputs_for(layer, device)
    assert_same_bits(loaded(*inputs), layer(*inputs))


@each_kind
def test_casts_and_moves_damage_no_code_or_scale(device, kind):
    layer = KINDS[kind][0]()
    before = {name: each.clone() for name, each in layer.named_buffers()}
    model = torch.nn.Sequential(layer)
    model.to(device, torch.bfloat16).half().double().type(torch.float32).to(device).bfloat16()
    for name, buffer in copy.deepcopy(layer).named_buffers():
        assert buffer.device.type == device
        assert_same_bits(buffer, before[name])
    assert all(each.dtype == torch.bfloat16 for each in layer.parameters())
    assert layer(*inputs_for(layer, device, torch.bfloat16)).dtype == torch.bfloat16
    assert all(each.is_meta for each in model.to("meta").buffers())
    assert [each.dtype for each in model.to_empty(device=device).buffers()] == [
        each.dtype for each in before.values()
    ]


@pytest.mark.parametrize("assign", [False, True])
def test_loading_widens_scales_but_never_converts_codes(assign):
    layer = Fp8Linear(128, 128, bias=False)
    stored = {
        "weight": torch.ones(128, 128).to(FP8),
        "weight_scale_inv": torch.full((1, 1), 0.25).bfloat16(),
    }
    layer.load_state_dict(stored, assign=assign)
    assert layer(torch.ones(128))[0] == pytest.approx(32)
    with pytest.raises(
        ValueError, match=r"weight: expected torch.float8_e4m3fn, got torch.float32"
    ):
        layer.load_state_dict(stored | {"weight": torch.ones(128, 128)}, assign=assign)


def test_loading_refuses_4_bit_weights_that_overflow():
    layer = W4A8Linear(128, 32)
    stored = {name: each.clone() for name, each in layer.state_dict().items()}
    stored["qweight"].fill_(-1)
    stored["s2_scales"].fill_(9)
    with pytest.raises(ValueError, match=r"qweight: .* got 135"):
        layer.load_state_dict(stored)
    assert not layer.qweight.any()


@pytest.mark.parametrize(
    ("options", "activation"),
    [
        ({"first_expert": 1}, lambda x: functional.silu(x[:64]) * x[64:]),
        (
            {"limit": 0.5},
            lambda x: functional.silu(x[:64].clamp(max=0.5)) * x[64:].clamp(-0.5, 0.5),
        ),
        ({"activation": gelu_gate, "first_expert": 1}, gelu_gate),
        ({"activation": torch.relu, "gated": False}, torch.relu),
    ],
)
def test_experts_compute_their_definition(device, options, activation):
    layer = experts(device, **options)
    x, ids, weights = inputs_for(layer, device)
    first, second = map(octavo.dequantize, layer.quantized)
    want = torch.zeros_like(x)
    for token, choice in torch.cartesian_prod(torch.arange(5), torch.arange(2)).tolist():
        if 0 <= (expert := ids[token, choice] - layer.first_expert) < 4:
            want[token] += (
                weights[token, choice] * second[expert] @ activation(first[expert] @ x[token])
            )
    assert ((layer(x, ids, weights) - want).norm(dim=1) <= 0.08 * want.norm(dim=1)).all()


@each_kind
def test_compiles_whole(device, kind):
    torch.compiler.reset()
    layer = KINDS[kind][0]().to(device)
    inputs = inputs_for(layer, device)
    assert_same_bits(
        torch.compile(layer, fullgraph=True, backend="aot_eager")(*inputs), layer(*inputs)
    )


@pytest.mark.gpu
@each_kind
def test_a_graph_follows_new_inputs(kind):
    layer = KINDS[kind][0]().cuda()
    inputs = inputs_for(layer, "cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = layer(*inputs)
    for each in inputs:
        each.copy_(each.flip(0))
    graph.replay()
    assert_same_bits(replayed, layer(*inputs))


def test_bad_arguments_are_named():
    weight = octavo.quantize(torch.ones(2, 8, 128), (128, 128))
    with pytest.raises(ValueError, match="weight: expected 2 axes"):
        Fp8Linear.from_quantized(weight)
    with pytest.raises(ValueError, match=r"bias: expected shape \[8\]"):
        Fp8Linear.from_quantized(octavo.quantize(torch.ones(8, 128)), torch.ones(9))
    with pytest.raises(TypeError, match="weight: expected an Int4Weight"):
        W4A8Linear.from_quantized(weight)
    with pytest.raises(ValueError, match="gate_up: expected shape"):
        Fp8Experts.from_quantized(weight, weight)
    with pytest.raises(ValueError, match="activation: expected one"):
        experts(gated=False)
    with pytest.raises(ValueError, match="limit: expected None"):
        experts(activation=gelu_gate, limit=math.pi)
