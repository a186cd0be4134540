"""Lone MoE layers of vLLM's, with the options that its other models give them."""

import pytest
import torch
import torch.nn.functional as F

pytest.importorskip("vllm", reason="`make test-serving` installs vLLM")

import vllm_workers  # isort: skip
from vllm.config import set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers import activation
from vllm.model_executor.layers.fused_moe import FusedMoEFactory
from vllm.model_executor.layers.quantization.compressed_tensors import compressed_tensors

import octavo
from octavo._engines.scope import building
from octavo._formats.words import as_words
from served import distance

EXPERTS, SIZE = 4, 256
WEIGHTS = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 128}
FP8_ROWS = {"type": "float", "num_bits": 8, "strategy": "token", "dynamic": True}
METHODS = "vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe"


@pytest.fixture
def config(checkpoint):
    vllm_workers.start_worker(config := vllm_workers.config_of(checkpoint("int4")))
    with set_current_vllm_config(config), torch.no_grad():
        yield config


def made(inputs=None, top_k=2, **options):
    """The layer, and Octavo's reasons to decline it."""
    group = {"targets": ["Linear"], "weights": WEIGHTS, "input_activations": inputs}
    settings = {"format": "pack-quantized", "config_groups": {"all": group}}
    quantization = compressed_tensors.CompressedTensorsConfig.from_config(settings)
    with building(None) as build:
        layer = FusedMoEFactory(
            EXPERTS, top_k, SIZE, SIZE, params_dtype=torch.bfloat16, prefix="layers.0.experts",
            quant_config=quantization, **options,
        )  # fmt: skip
    return layer, build.reasons


def filled(layer):
    """Each projection's values and biases, after vLLM has loaded them."""
    experts, values, tensors = layer.routed_experts, {}, {}
    names = experts.ckpt_gate_proj_name, experts.ckpt_up_proj_name, experts.ckpt_down_proj_name
    for name in filter(None, names):
        floats = torch.randn(EXPERTS, SIZE, SIZE, dtype=torch.bfloat16) / 4
        weight = octavo.quantize_weight(floats, "int4", group_size=128, symmetric=True)
        bias = torch.randn(EXPERTS, SIZE, dtype=torch.bfloat16) * 8 * layer.moe_config.has_bias
        stored = {"weight_packed": as_words(weight.codes), "weight_scale": weight.scales}
        for key, stack in (stored | {"bias": bias}).items():
            tensors |= {f"{e}.{name}.{key}": x for e, x in enumerate(stack)}
        values[name] = octavo.dequantize(weight).float(), bias.float()
    list(layer.load_weights(tensors.items()))
    experts.quant_method.process_weights_after_loading(experts)
    return list(values.values())


def error_of(config, layer, function, on_input=False, scale=1.0):
    torch.manual_seed(0)
    *firsts, (down, down_bias) = filled(layer)
    x, logits = torch.randn(19, SIZE, dtype=torch.bfloat16), torch.randn(19, EXPERTS)
    weights, ids = logits.softmax(1).topk(layer.routed_experts.top_k)
    before, after = (weights, 1) if on_input else (torch.ones_like(weights), weights[..., None])
    rows = x.float()[:, None] * before[..., None]
    products = [torch.einsum("tck,tcnk->tcn", rows, w[ids]) + bias[ids] for w, bias in firsts]
    hidden = function(torch.cat(products, -1))
    want = (torch.einsum("tck,tcnk->tcn", hidden, down[ids]) + down_bias[ids]) * after
    with set_forward_context(None, config):
        return distance(layer(x, logits), scale * want.sum(1))


UNGATED = {"ckpt_names": ("up_proj", "down_proj", None)}
# The options, and vLLM's own definition of the function.
GATES = {
    "silu": ({}, lambda: activation.SiluAndMul()),
    "clamped": ({"swiglu_limit": 2.0}, lambda: activation.SiluAndMulWithClamp(2.0)),
    "gelu_tanh": ({"activation": "gelu_tanh"}, lambda: activation.GeluAndMul("tanh")),
    "swigluoai": (
        {"activation": "swigluoai", "has_bias": True},
        lambda: activation.SwigluOAIAndMul(),
    ),
    "swigluoai_uninterleave": (
        {"activation": "swigluoai_uninterleave", "swiglu_limit": 3.0, "swiglu_alpha": 1.7}
        | {"swiglu_beta": 0.5},
        lambda: activation.SiluAndMulWithClamp(3.0, 1.7, 0.5),
    ),
    "situ": (
        {"activation": "situ", "activation_situ_beta": 4.0, "activation_situ_linear_beta": 2.0},
        lambda: activation.SituAndMul(4.0, 2.0),
    ),
    "relu2_no_mul": (
        UNGATED | {"activation": "relu2_no_mul"},
        lambda: activation.ReLUSquaredActivation(),
    ),
    "silu_no_mul": (UNGATED | {"activation": "silu_no_mul"}, lambda: F.silu),
    "gelu_tanh_no_mul": (
        UNGATED | {"activation": "gelu_tanh_no_mul"},
        lambda: torch.nn.GELU("tanh"),
    ),
}


@pytest.mark.parametrize("name", GATES)
def test_each_gate(config, name):
    options, definition = GATES[name]
    layer, _ = made(renormalize=False, **options)
    assert error_of(config, layer, definition()) < 0.006


def test_routing_weights_on_the_input(config):
    layer, _ = made(top_k=1, renormalize=False, apply_router_weight_on_input=True)
    assert error_of(config, layer, activation.SiluAndMul(), on_input=True) < 0.006


@pytest.mark.parametrize("mode", ["ROUTER", "OUTPUT"])
def test_the_routed_scaling_factor_counts_once(config, mode):
    from vllm.model_executor.layers.fused_moe.runner.moe_runner import RoutedScaleMode

    layer, _ = made(
        renormalize=False, routed_scaling_factor=2.5, routed_scale_mode=RoutedScaleMode[mode],
        use_grouped_topk=True, num_expert_group=1, topk_group=1,
    )  # fmt: skip
    assert error_of(config, layer, activation.SiluAndMul(), scale=2.5) < 0.006


def test_int4_by_fp8_inputs(config, monkeypatch):
    chooser = f"{METHODS}.compressed_tensors_moe_w4a8_fp8.select_w4a8_moe_backend"
    monkeypatch.setattr(chooser, lambda **_: (None, None))  # vLLM has one only on a GPU.
    layer, _ = made(FP8_ROWS, renormalize=False)
    assert 0.01 < error_of(config, layer, activation.SiluAndMul()) < 0.07


@pytest.mark.parametrize(
    ("options", "settings", "reason"),
    [
        ({"activation": "gelu"}, {}, "the gate gelu"),
        ({"activation": "swiglustep"}, {}, "the gate swiglustep"),
        ({"swiglu_alpha": 1.7}, {}, "the gate silu, or these settings"),
        ({"activation": "swigluoai", "swiglu_limit": 5.0}, {}, "the gate swigluoai"),
        ({}, {"FusedMoEConfig.moe_backend": "marlin"}, "the MoE back end is set to marlin"),
        ({}, {"FusedMoEConfig.is_lora_enabled": True}, "LoRA"),
        ({}, {"FusedMoEParallelConfig.enable_eplb": True}, "cannot be moved"),
        ({}, {"FusedMoEParallelConfig.all2all_backend": "passthrough"}, "tokens from passthrough"),
        (
            {},
            {"FusedMoEParallelConfig.all2all_backend": "flashinfer_nvlink_two_sided"}
            | {"FusedMoEParallelConfig.use_all2all_kernels": True},
            "tokens from flashinfer_nvlink_two_sided",
        ),
    ],
)
def test_what_it_declines_goes_to_vllm(config, monkeypatch, options, settings, reason):
    from vllm.model_executor.layers.fused_moe.oracle.int_wna16 import WNA16MoEBackend

    chooser = f"{METHODS}.compressed_tensors_moe_wna16.select_wna16_moe_backend"
    monkeypatch.setattr(chooser, lambda **_: (WNA16MoEBackend.TRITON, "vLLM's kernel"))
    for name, value in settings.items():  # vLLM refuses most of these on one CPU.
        fixed = property(lambda _, value=value: value, lambda *_: None)
        monkeypatch.setattr(f"vllm.model_executor.layers.fused_moe.config.{name}", fixed)
    layer, (why,) = made(**options)
    assert layer.routed_experts.quant_method.experts_cls == "vLLM's kernel"
    assert reason in why
