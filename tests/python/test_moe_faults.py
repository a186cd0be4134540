"""Inputs on which MoE layers have gone wrong. The results were worked out by hand."""

import itertools

import pytest
import torch

import octavo
from experts import quantized_stack, summed_over_ranks
from octavo.nn import QuantizedExperts
from octavo.nn._any_experts import experts_of
from octavo.parallel import expert_parallel, row_parallel
from support import FP8, assert_same_bits, constant_weight


def constant_stack(values, shape, device, stack):
    """All the weights of an expert have its value."""
    plain = torch.tensor(values, device=device).view(-1, 1, 1).expand(-1, *shape)
    return quantized_stack(plain.contiguous(), stack)


def everyone(x, weights):
    """Each token chooses every expert."""
    ids = torch.arange(len(weights), device=x.device).repeat(x.shape[0], 1)
    return ids, torch.tensor(weights, device=x.device).repeat(x.shape[0], 1)


def swiglu(products):
    gate, up = products.chunk(2, -1)
    return torch.nn.functional.silu(gate) * up


@pytest.mark.parametrize("stack", [None, "fp8-channel", "int8-channel", "mxfp4", "qserve-channel"])
@pytest.mark.parametrize("activation", [None, swiglu])
def test_a_result_is_weighted_before_it_is_narrowed(device, stack, activation):
    """Each product of the second matmul is 131,072. The formats store 0.25 and 1 to within 2^-9."""
    gate_up = constant_stack([0.25], (256, 128), device, stack)
    down = constant_stack([1.0], (128, 128), device, stack)
    for input_format, tokens in itertools.product(
        [None, "none"], [1, 300 if device == "cuda" else 2]
    ):
        x = torch.ones(tokens, 128, dtype=torch.float16, device=device)
        layer = experts_of(gate_up, down, activation=activation, input_format=input_format)
        got = layer(x, *everyone(x, [1 / 8]))
        torch.testing.assert_close(got, torch.full_like(x, 16384), rtol=2**-7, atol=0)


def squaring(device, gate_up_scale, down_codes, down_scale, **options):
    """Experts whose hidden values all are `(gate_up_scale * sum(x)) ** 2`."""
    down = torch.tensor(down_codes, dtype=torch.int8, device=device)[:, None].repeat(1, 128, 1)
    ones = torch.ones(len(down), 1, 1, device=device)
    gate_up = octavo.Weight("int8", torch.ones_like(down), ones * gate_up_scale, (None, None))
    down = octavo.Weight("int8", down, ones * down_scale, (None, None))
    options.setdefault("gate", octavo.Gate("relu2", "ungated"))
    return QuantizedExperts(gate_up, down, **options)


@pytest.mark.parametrize("scale", [1, 64], ids=["low bits", "range"])
@pytest.mark.parametrize("is_custom", [False, True])
def test_results_that_cancel_keep_their_bits_in_fp16(device, scale, is_custom, monkeypatch):
    """The two experts give 2,049 and -2,048 times the scale, in one process and on two ranks."""
    options = (
        {"gate": octavo.Gate(layout="ungated"), "activation": torch.square} if is_custom else {}
    )
    layer = squaring(device, 1 / 128, [[17] + [16] * 127, [-16] * 128], scale, **options)
    x = torch.ones(3, 128, dtype=torch.float16, device=device)
    inputs = x, *everyone(x, [1.0, 1.0])
    assert_same_bits(layer(*inputs), x * scale)
    assert_same_bits(summed_over_ranks(expert_parallel, layer, 2, inputs, monkeypatch), x * scale)


def test_a_routing_weight_on_the_input_applies_once(backend_device):
    layer = squaring(backend_device, 1 / 128, [[1] * 128], 1 / 128)
    x = torch.full((2, 128), 64, dtype=torch.bfloat16, device=backend_device)
    options = {"gate": layer.gate, "weights_on_input": True, "scale": 2.5}
    assert (octavo.moe(x, *everyone(x, [0.5]), *layer.quantized, **options) == 2560).all()


@pytest.mark.parametrize("stack", [None, "mxfp4"])
@pytest.mark.parametrize("tokens", [0, 3])
def test_a_layers_fp8_inputs_keep_their_scales(device, stack, tokens):
    """The first product is 1,280."""
    scales = torch.tensor([2.0, 8.0], device=device).repeat(tokens, 1)
    x = octavo.QuantizedTensor(torch.ones(tokens, 256, device=device).to(FP8), scales, 128)
    gate_up = constant_stack([1.0], (128, 256), device, stack)
    down = constant_stack([2.0**-13], (256, 128), device, stack)
    got = octavo.moe(x, *everyone(x, [1.0]), gate_up, down, gate=octavo.Gate("relu2", "ungated"))
    assert_same_bits(got, torch.full(x.shape, 1280**2 / 64, dtype=torch.bfloat16))


def test_downs_bias_is_added_on_one_rank(device, monkeypatch):
    gate_up = constant_weight("mxfp4", 0, 2880, [[[127] * 90] * 128] * 2, device)
    down = constant_weight("mxfp4", 0, 64, [[[127] * 2] * 2880] * 2, device)
    layer = QuantizedExperts(gate_up, down, down_bias=torch.full((2, 2880), 8.0, device=device))
    x = torch.ones(3, 2880, dtype=torch.bfloat16, device=device)
    inputs = x, *everyone(x, [0.25, 0.5])
    assert_same_bits(summed_over_ranks(row_parallel, layer, 2, inputs, monkeypatch), 6 * x)


@pytest.mark.parametrize("ranks", [2, 4, 8])
@pytest.mark.parametrize("layout", ["halves", "interleaved"])
def test_a_layers_shares_of_a_width_of_704_add_up(device, ranks, layout, monkeypatch):
    rows = [[1]] * 704 + [[1 / 32]] * 704 if layout == "halves" else [[1], [1 / 32]] * 704
    gate_up, down = (
        constant_weight("int4", 9, 32, [rows], device),
        constant_weight("int4", 9, 704, [[[1] * 6] * 32], device, 128),
    )
    layer = QuantizedExperts(gate_up, down, gate=octavo.Gate(layout=layout))
    x = torch.ones(1, 32, dtype=torch.float16, device=device)
    inputs = x, *everyone(x, [1.0])
    assert_same_bits(summed_over_ranks(row_parallel, layer, ranks, inputs, monkeypatch), 22528 * x)
