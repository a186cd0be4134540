import copy
import io
import math
import runpy
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.nn import functional

import octavo
from experts import GATES, Layer, through
from octavo.nn import (
    Fp8Experts,
    Fp8Linear,
    QuantizedExperts,
    QuantizedLinear,
    W4A8Experts,
    W4A8Linear,
)
from octavo.nn._any_experts import experts_of
from support import FP8, assert_same_bits, rebuilt


def dense(form, group_size=None, device="cpu", **options):
    """Its rows are not a multiple of 16 bytes long, so on a GPU they are padded."""
    weight = octavo.quantize_weight(torch.randn(72, 200) / 14, form, group_size=group_size)
    return QuantizedLinear(weight, torch.randn(72), **options).to(device)


def act_order(stack=()):
    weight = octavo.quantize_weight(torch.randn(*stack, 200 if stack else 72, 200) / 14, "int4")
    return rebuilt(weight, g_idx=torch.rand(*stack, 200).argsort() // 32)


def act_order_experts(device="cpu"):
    gate_up = octavo.quantize_weight(torch.randn(4, 400, 200) / 14, "nvfp4")
    return QuantizedExperts(gate_up, act_order((4,))).to(device)


def experts(device="cpu", gated=True, form=None, **options):
    gate_up, down = torch.randn(4, (1 + gated) * 64, 200) / 14, torch.randn(4, 200, 64) / 8
    if form:
        stacks = (octavo.quantize_weight(each, form) for each in (gate_up, down))
        return QuantizedExperts(*stacks, **options).to(device)
    weights = (octavo.quantize(each.to(device), (128, 128)) for each in (gate_up, down))
    return Fp8Experts.from_quantized(*weights, **options)


def biased_experts(device="cpu", stack=None, gate="gpt-oss"):
    case = Layer(
        0, "cpu", experts=4, hidden=200, width=72, stack=stack, gate=gate, bias=torch.float32
    )
    return experts_of(case.gate_up, case.down, **case.options).to(device)


def w4a8_experts(device="cpu", group_size=128):
    stacks = torch.randn(4, 144, 200) / 14, torch.randn(4, 200, 72) / 8
    return W4A8Experts(*(octavo.quantize_int4(each, group_size) for each in stacks)).to(device)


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
    "biased_experts": (
        biased_experts,
        partial(Fp8Experts, 4, 200, 72, **GATES["gpt-oss"], bias=True),
    ),
    # A general layer has no blank form, so another one takes the state dict.
    "int8": (partial(dense, "int8"),) * 2,
    "weight_only": (partial(dense, "fp8", 32, input_format="none"),) * 2,
    "int8_experts": (partial(experts, form="int8"),) * 2,
    "w4a8_experts": (w4a8_experts,) * 2,
    "per_channel_experts": (partial(biased_experts, stack="qserve-channel", gate="relu2"),) * 2,
    "int4": (partial(dense, "int4", 64),) * 2,
    "nvfp4": (partial(dense, "nvfp4"),) * 2,
    "act_order": (lambda device="cpu": QuantizedLinear(act_order()).to(device),) * 2,
    "mxfp4_experts": (partial(experts, form="mxfp4"),) * 2,
    "act_order_experts": (act_order_experts,) * 2,
}
each_4_bit_kind = pytest.mark.parametrize("kind", list(KINDS)[-5:])
each_kind = pytest.mark.parametrize("kind", KINDS)


def inputs_for(layer, device, dtype=torch.float32):
    x = torch.randn(5, 200, device=device, dtype=dtype)
    return (x, *routing(device)) if isinstance(layer, QuantizedExperts) else (x,)


def as_bytes(tensor):
    return tensor.flatten().contiguous().view(torch.uint8)


def test_state_dicts_have_the_published_names():
    names = {kind: set(make().state_dict()) for kind, (make, _) in KINDS.items()}
    assert names["fp8"] == {"weight", "weight_scale_inv", "bias"}
    assert names["w4a8"] == {"qweight", "s1_scales", "s2_scales", "s2_zeros", "bias"}
    assert names["per_channel"] == {"qweight", "s1_scales", "s1_szeros"}
    assert names["experts"] == {
        name + end for name in ("gate_up_proj", "down_proj") for end in ("", "_scale_inv")
    }
    assert names["int8"] == names["weight_only"] == {"weight", "weight_scale", "bias"}
    assert names["int8_experts"] == {name.removesuffix("_inv") for name in names["experts"]}
    assert names["int4"] == names["int8"] | {"weight_zeros"}
    assert names["nvfp4"] == names["int8"] | {"weight_scale_2"}
    assert names["act_order"] == {"weight", "weight_scale", "weight_zeros", "weight_g_idx"}
    assert names["mxfp4_experts"] == names["int8_experts"]
    assert names["biased_experts"] == names["experts"] | {"gate_up_proj_bias", "down_proj_bias"}
    assert names["w4a8_experts"] == {
        f"{expert}.{matrix}_proj.{name}"
        for expert in range(4)
        for matrix in ("gate", "up", "down")
        for name in names["w4a8"] - {"bias"}
    }


@pytest.mark.parametrize("group_size", [128, None])
def test_qserves_experts_save_and_load_each_matrix_as_its_linear_layer_does(group_size):
    layer = w4a8_experts(group_size=group_size)
    up = W4A8Linear(200, 72, bias=False, group_size=group_size)
    up.load_state_dict({name: layer.state_dict()[f"2.up_proj.{name}"] for name in up.state_dict()})
    want = octavo.dequantize(layer.quantized[0])
    assert torch.equal(octavo.dequantize(up.quantized), want[2, 72:])
    memory = layer.quantized[0].packed
    keys = layer.load_state_dict(up.state_dict(prefix="1.gate_proj."), strict=False)
    assert (len(keys.missing_keys), keys.unexpected_keys) == (11 * len(up.state_dict()), [])
    want[1, :72] = want[2, 72:]
    assert torch.equal(octavo.dequantize(layer.quantized[0]), want)
    assert layer.quantized[0].packed is memory
    with pytest.raises(ValueError, match=r"0\.down_proj\.qweight: weight\.packed: expected shape"):
        layer.load_state_dict(up.state_dict(prefix="0.down_proj."), strict=False)


@pytest.mark.parametrize("gate", GATES)
@pytest.mark.parametrize("stack", [None, "int4-32", "qserve-128"])
def test_experts_take_a_gate_and_biases_or_an_activation_in_its_place(device, stack, gate):
    case = Layer(5, device, hidden=64, width=96, stack=stack, gate=gate, bias=torch.bfloat16)
    inputs, stacks = (case.x, case.ids, case.weights), (case.gate_up, case.down)
    assert_same_bits(experts_of(*stacks, **case.options)(*inputs), case.run())
    native, limit = case.options.get("gate", octavo.Gate()), case.options.get("limit")
    options = {"gate": octavo.Gate(layout=native.layout), "limit": None}
    options["activation"] = lambda products: through(native, limit, products).to(products.dtype)
    case.assert_close(experts_of(*stacks, **case.options | options)(*inputs))


@each_kind
def test_state_dicts_hold_no_padding_and_no_kernels_order(device, kind):
    for name, tensor in KINDS[kind][0]().to(device).state_dict().items():
        assert tensor.is_contiguous(), name
        assert tensor.untyped_storage().nbytes() == tensor.nbytes, name


@pytest.mark.parametrize("kind", ["fp8", "w4a8", "int8", "weight_only"])
def test_a_layer_with_unquantised_inputs_multiplies_its_weights_as_they_are(device, kind):
    weight = KINDS[kind][0]().to(device).quantized
    make = {"fp8": Fp8Linear.from_quantized, "w4a8": W4A8Linear.from_quantized}
    layer = make.get(kind, QuantizedLinear)(weight, input_format="none")
    x = torch.randn(5, 200, device=device)
    want = x.double() @ octavo.dequantize(weight).double().T
    assert (layer(x) - want).norm() < 4e-3 * want.norm()  # INT8 inputs would give 6e-3.


@pytest.mark.parametrize("form", ["fp8", "int8"])
def test_a_general_layer_shares_its_weight_and_is_linear(device, form):
    weight = octavo.quantize_weight(torch.randn(72, 200, device=device), form)
    x, bias = torch.randn(5, 200, device=device), torch.randn(72, device=device)
    layer = QuantizedLinear(weight, bias)
    assert layer.quantized.codes.data_ptr() == weight.codes.data_ptr()
    assert_same_bits(layer(x), octavo.linear(x, weight, bias))


@pytest.mark.gpu
def test_rows_are_aligned_once_when_they_reach_a_gpu():
    moved, loaded = dense("int8", device="cuda"), dense("int8", device="meta")
    loaded.load_state_dict(moved.state_dict(), assign=True)
    for layer in (moved, loaded):
        assert layer.weight.stride() == (208, 1)
        assert layer.quantized.codes is layer.weight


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
        assert torch.equal(as_bytes(buffer.cpu()), as_bytes(before[name]))
        assert buffer.dtype == before[name].dtype
    assert all(each.dtype == torch.bfloat16 for each in layer.parameters())
    assert layer(*inputs_for(layer, device, torch.bfloat16)).dtype == torch.bfloat16
    assert all(each.is_meta for each in model.to("meta").buffers())
    assert [each.dtype for each in model.to_empty(device=device).buffers()] == [
        each.dtype for each in before.values()
    ]
    assert model.state_dict()


@each_4_bit_kind
def test_a_4_bit_layer_loads_in_place(device, kind):
    layer, other = (KINDS[kind][0]().to(device) for _ in range(2))
    before = [each.data_ptr() for each in layer.buffers()]
    layer.load_state_dict({name: each.cpu() for name, each in other.state_dict().items()})
    assert [each.data_ptr() for each in layer.buffers()] == before
    inputs = inputs_for(layer, device)
    assert_same_bits(layer(*inputs), other(*inputs))


@pytest.mark.gpu
@each_4_bit_kind
def test_a_graph_follows_loaded_weights(kind):
    layer, other = (KINDS[kind][0]().cuda() for _ in range(2))
    inputs = inputs_for(layer, "cuda", torch.bfloat16)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = layer(*inputs)
    layer.load_state_dict(other.state_dict())
    graph.replay()
    assert_same_bits(replayed, other(*inputs))


@each_4_bit_kind
def test_a_saved_4_bit_layer_holds_no_records(kind):
    layer, file = KINDS[kind][0](), io.BytesIO()
    torch.save(layer, file)
    records = next(each for each in layer.buffers() if each.dtype == torch.int8)
    assert records.flatten()[:64].numpy().tobytes() not in file.getvalue()
    inputs = inputs_for(layer, "cpu")
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert_same_bits(loaded(*inputs), layer(*inputs))
    assert repr(loaded) == repr(layer)


def test_a_4_bit_layer_has_one_copy_and_saves_the_stored_form():
    weight = octavo.quantize_weight(torch.randn(256, 1024), "int4", group_size=128)
    layer = QuantizedLinear(weight)
    assert layer.quantized.repacked.records is weight.repacked.records
    stored = layer.state_dict()
    held, saved = (sum(x.nbytes for x in each) for each in (layer.buffers(), stored.values()))
    assert held < 1.01 * saved
    for name, part in {"": "codes", "_scale": "scales", "_zeros": "zeros"}.items():
        assert_same_bits(stored["weight" + name], getattr(weight, part))


def test_a_4_bit_layer_takes_the_form_that_it_loads():
    weight = act_order()
    layer = QuantizedLinear(octavo.quantize_weight(torch.ones(72, 200), "int4", symmetric=True))
    stored = QuantizedLinear(rebuilt(weight, scales=weight.scales.half())).state_dict()
    layer.load_state_dict(stored)
    for name, tensor in layer.state_dict().items():
        assert tensor.dtype == stored[name].dtype
        assert torch.equal(tensor, stored.pop(name))
    assert not stored


def test_a_4_bit_layer_loads_part_of_a_state_dict_and_names_what_is_wrong():
    model = torch.nn.Sequential(dense("int4", 64))
    before = octavo.dequantize(model[0].quantized)
    part = {"0.weight_scale": model.state_dict()["0.weight_scale"] * 2}
    result = model.load_state_dict(part, strict=False)
    assert sorted(result.missing_keys) == ["0.bias", "0.weight", "0.weight_zeros"]
    for fault, message in [
        ({"0.weight": before}, "0.weight: codes: expected torch.uint8"),
        ({"0.weight": torch.zeros(64, 100, dtype=torch.uint8)}, "0.weight: shape: expected"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.load_state_dict(fault, strict=False)
    assert_same_bits(octavo.dequantize(model[0].quantized), before * 2)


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
@pytest.mark.parametrize(
    ("form", "input_format", "error"),
    [
        (None, None, 0.08),
        (None, "none", 0.01),
        ("fp8", None, 0.08),
        ("int8", None, 0.03),
        ("int8", "none", 0.01),
        ("int4", None, 0.01),
    ],
)
def test_experts_compute_their_definition(device, options, activation, form, input_format, error):
    layer = experts(device, form=form, input_format=input_format, **options)
    x, ids, weights = inputs_for(layer, device)
    first, second = map(octavo.dequantize, layer.quantized)
    want = torch.zeros_like(x)
    for token, choice in torch.cartesian_prod(torch.arange(5), torch.arange(2)).tolist():
        if 0 <= (expert := ids[token, choice] - layer.first_expert) < 4:
            want[token] += (
                weights[token, choice] * second[expert] @ activation(first[expert] @ x[token])
            )
    assert ((layer(x, ids, weights) - want).norm(dim=1) <= error * want.norm(dim=1)).all()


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


def test_the_example_of_the_formats(capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "formats.py"))
    errors = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()]
    assert [0.02 < error < 0.045 for error in errors[:4]] == [True] * 4
    assert [0.002 < error < 0.012 for error in errors[4:6]] == [True] * 2
    assert [0.05 < error < 0.13 for error in errors[6:]] == [True] * 3


def test_bad_arguments_are_named():
    weight = octavo.quantize(torch.ones(2, 8, 128), (128, 128))
    with pytest.raises(ValueError, match="weight: expected 2 axes"):
        Fp8Linear.from_quantized(weight)
    with pytest.raises(ValueError, match=r"bias: expected shape \[8\]"):
        Fp8Linear.from_quantized(octavo.quantize(torch.ones(8, 128)), torch.ones(9))
    with pytest.raises(TypeError, match="weight: expected an Int4Weight"):
        W4A8Linear.from_quantized(weight)
    with pytest.raises(TypeError, match=r"weight: expected a Weight, .* got QuantizedTensor"):
        QuantizedLinear(weight)
    with pytest.raises(TypeError, match=r"gate_up: expected a Weight, .* got QuantizedTensor"):
        QuantizedExperts(weight, weight)
    with pytest.raises(ValueError, match=r"input_format: expected 'none' or .* got 'bf16'"):
        Fp8Linear(8, 8, input_format="bf16")
    with pytest.raises(ValueError, match="gate_up: expected shape"):
        Fp8Experts.from_quantized(weight, weight)
    with pytest.raises(ValueError, match="activation: expected one"):
        experts(gated=False)
    with pytest.raises(ValueError, match="limit: expected None"):
        experts(activation=gelu_gate, limit=math.pi)
    with pytest.raises(ValueError, match="gate: expected only a layout beside an activation"):
        experts(activation=gelu_gate, gate=octavo.Gate("relu2"))
    with pytest.raises(ValueError, match=r"gate_up: expected shape \[4, 64, 200\]"):
        experts(gate=octavo.Gate(layout="ungated"))
    with pytest.raises(ValueError, match=r"down_bias: expected shape \[4, 200\]"):
        experts(down_bias=torch.ones(200))
    with pytest.raises(TypeError, match="gate_up: expected an Int4Weight"):
        W4A8Experts(weight, weight)


@pytest.mark.parametrize("compiles", [False, True])
def test_a_backward_pass_through_a_layer_fails(device, compiles):
    layer = octavo.nn.Fp8Linear.from_linear(torch.nn.Linear(128, 128, device=device))
    x = torch.randn(4, 128, device=device, requires_grad=True)
    call = torch.compile(layer, fullgraph=True, backend="aot_eager") if compiles else layer
    y = x + call(x)
    assert torch.equal(y, x + layer(x.detach()))
    with pytest.raises(RuntimeError, match="pass no gradient"):
        y.sum().backward()


def test_autocast(device):
    weight, x = torch.randn(32, 128, device=device), torch.randn(4, 128, device=device)
    want = octavo.quantize_int4(weight)
    with torch.autocast(torch.device(device).type, torch.bfloat16):
        layer = octavo.nn.W4A8Linear.from_quantized(octavo.quantize_int4(weight))
        y, values = layer(x), octavo.dequantize(want, torch.float16)
    assert torch.equal(values, octavo.dequantize(want, torch.float16))
    assert torch.equal(layer.qweight, want.packed)
    assert y.dtype == torch.bfloat16
    assert torch.equal(y, layer(x.bfloat16()))
