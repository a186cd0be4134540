import copy
import gc
import weakref
from unittest import mock

import pytest
import torch
import transformers
from torch import nn
from torch.nn.utils import parametrizations, prune

import octavo
from octavo import Gate
from tiny_models import (
    CONFIGS,
    SIZES,
    distance,
    input_formats,
    logits,
    make,
    quantized_layers,
    twin,
)

# The twin has the same weights, so this is what quantising the activations costs.
NEAR = {"fp8": 0.08, "w4a8": 0.03}


@pytest.mark.parametrize("form", NEAR)
@pytest.mark.parametrize("kind", CONFIGS)
def test_a_converted_model_matches_its_dequantised_twin(device, kind, form):
    original = make(kind)
    model = octavo.convert(copy.deepcopy(original).to(device), form)
    restored = twin(model, original)
    assert 0 < distance(model, restored) < NEAR[form]
    for got, want in zip(restored.parameters(), original.parameters(), strict=True):
        assert (got - want).norm() <= {"fp8": 0.03, "w4a8": 0.11}[form] * want.norm()
    left = [name for name, each in model.named_parameters() if each.dim() > 1]
    assert all(
        name.endswith(
            (
                "embed_tokens.weight",
                "wte.weight",
                "wpe.weight",
                "lm_head.weight",
                "mlp.gate.weight",
                "router.weight",
                "word_embeddings.weight",
            )
        )
        for name in left
    )


@pytest.mark.parametrize(
    ("form", "input_format", "weights_off", "inputs_off"),
    [
        ("fp8", "none", 0.03, 0.01),
        ("fp8-channel", None, 0.03, 0.08),
        ("fp8-channel", "none", 0.03, 0.01),
        ("int8", None, 0.008, 0.03),
        ("int8", "none", 0.008, 0.01),
        ("int8", "fp8", 0.008, 0.01),
        ("w4a8", "none", 0.11, 0.01),
    ],
)
@pytest.mark.parametrize("kind", ["llama", "gpt2", "qwen3_moe"])
def test_each_format_runs_and_is_saved_with_its_inputs(
    tmp_path, device, kind, form, input_format, weights_off, inputs_off
):
    original = make(kind)
    model = octavo.convert(copy.deepcopy(original).to(device), form, input_format=input_format)
    restored = twin(model, original)
    assert distance(model, restored) < inputs_off
    for got, want in zip(restored.parameters(), original.parameters(), strict=True):
        assert (got - want).norm() <= weights_off * want.norm()

    model.save_pretrained(tmp_path)
    loaded = octavo.from_pretrained(tmp_path, device=device)
    inputs = {"none" if input_format else form.removesuffix("-channel")}
    # No grouped kernel takes INT8 inputs, and the config says so.
    assert input_formats(loaded) == inputs | (
        {"none"} if (kind, form) == ("qwen3_moe", "int8") else set()
    )
    assert set(quantized_layers(loaded)) == set(quantized_layers(model))
    assert distance(loaded, model) == 0


@pytest.mark.parametrize("form", ["fp8-channel", "int8"])
def test_a_conv1d_has_a_scale_for_each_output_and_rows_that_run_along_k(form):
    layer = octavo.convert(make("gpt2"), form).transformer.h[0].mlp.c_fc
    state = layer.state_dict()
    assert (state["weight"].shape, state["weight_scale"].shape) == ((128, 512), (1, 512))
    layer.load_state_dict(state, assign=True)
    assert layer.quantized.codes.stride() == (128, 1)


@pytest.mark.parametrize("form", NEAR)
def test_qwen3s_experts_run_through_moe(form):
    model = octavo.convert(make("qwen3_moe"), form)
    with mock.patch("octavo.nn._experts.moe", wraps=octavo.moe) as moe:
        logits(model)
    assert moe.call_count == 2


@pytest.mark.parametrize(
    ("family", "name", "kind", "gate", "limit"),
    [
        ("deepseek_v4", "DeepseekV4", "deepseek_v4", Gate(), 10),
        ("gemma4", "Gemma4Text", "gemma4_text", Gate("gelu_tanh"), None),
        ("nemotron_h", "NemotronH", "nemotron_h", Gate("relu2", "ungated"), None),
        ("inkling2", "Inkling2", "inkling2_text", Gate(gate_cap=4, up_cap=25), None),
        ("minimax_m3_vl", "MiniMaxM3VL", "minimax_m3_vl_text", Gate(alpha=1.702, up_offset=1), 7),
    ],
)
def test_models_gates_need_no_activation(family, name, kind, gate, limit):
    # Older releases of transformers lack the newest of these models.
    modeling = pytest.importorskip(f"transformers.models.{family}.modeling_{family}")
    config = transformers.AutoConfig.for_model(kind)
    for size in ("hidden_size", "intermediate_size", "moe_intermediate_size"):
        setattr(config, size, 32)
    for count in ("num_experts", "num_local_experts", "n_routed_experts"):
        setattr(config, count, 2)
    config._experts_implementation = "eager"
    original = nn.ModuleDict({"experts": getattr(modeling, f"{name}Experts")(config)})
    for stack in original.parameters():
        nn.init.normal_(stack)
    model = octavo.convert(copy.deepcopy(original), "int8")
    assert (model.experts.gate, model.experts.limit, model.experts.activation) == (
        gate,
        limit,
        None,
    )
    inputs = torch.randn(6, 32), torch.tensor([[1, 0]] * 6), torch.rand(6, 2)
    got, want = model.experts(*inputs), twin(model, original).experts(*inputs)
    assert (got - want).norm() < 1e-5 * want.norm()


def test_a_state_dict_of_qserves_experts_is_saved_in_place_of_the_models(tmp_path):
    model, other = (octavo.convert(make("mixtral"), "w4a8") for _ in range(2))
    model.save_pretrained(tmp_path, state_dict=other.state_dict())
    assert distance(octavo.from_pretrained(tmp_path, device="cpu"), other) == 0


def test_experts_keep_an_activation_of_their_own_but_not_their_old_weights():
    original = make("qwen3_moe", hidden_act="gelu")
    model = copy.deepcopy(original)
    old = weakref.ref(model.model.layers[0].mlp.experts.down_proj)
    octavo.convert(model)
    gc.collect()
    assert old() is None
    assert model.model.layers[0].mlp.experts.activation is not None
    assert distance(model, twin(model, original)) < NEAR["fp8"]


@pytest.mark.parametrize("form", NEAR)
@pytest.mark.parametrize("kind", ["llama", "gpt2", "qwen3_moe", "mixtral"])
def test_a_converted_model_is_saved_and_loaded(tmp_path, kind, form):
    model = octavo.convert(make(kind), form)
    model.save_pretrained(tmp_path)
    assert distance(octavo.from_pretrained(tmp_path, device="cpu"), model) == 0


def test_a_converted_model_generates_after_a_cast(device):
    model = octavo.convert(make("llama")).to(device, torch.bfloat16)
    assert model.generate(
        torch.tensor([[5, 6]], device=device), min_new_tokens=3, max_new_tokens=3
    ).shape == (1, 5)


def test_a_converted_model_is_pickled(tmp_path):
    model = octavo.convert(make("mixtral"), "w4a8")
    torch.save(model, tmp_path / "model")
    assert distance(torch.load(tmp_path / "model", weights_only=False), model) == 0


def test_a_model_is_converted_once():
    with pytest.raises(ValueError, match="model: expected unquantised layers alone"):
        octavo.convert(octavo.convert(make("llama"), skip=["mlp"]), "w4a8")


def test_experts_of_another_layout_stay_as_they_are_with_a_warning():
    config = transformers.GptOssConfig(
        **SIZES, intermediate_size=64, num_key_value_heads=4, num_local_experts=4
    )
    with pytest.warns(UserWarning, match="GptOssExperts stays unquantised"):
        model = octavo.convert(transformers.GptOssForCausalLM(config).eval())
    assert (
        "model.layers.0.mlp.experts" in model.config.quantization_config["modules_to_not_convert"]
    )
    assert logits(model).isfinite().all()


def test_a_weight_that_a_distant_module_reads_is_left_alone():
    model = transformers.RwkvForCausalLM(transformers.RwkvConfig(**SIZES)).eval()
    assert logits(octavo.convert(model)).isfinite().all()


def test_heads_are_left_alone():
    config = transformers.BertConfig(**SIZES, intermediate_size=128)
    model = octavo.convert(transformers.BertForSequenceClassification(config).eval())
    assert [name for name, each in model.named_modules() if type(each) is nn.Linear] == [
        "classifier"
    ]
    assert logits(model).isfinite().all()


@pytest.mark.parametrize("form", NEAR)
def test_a_weight_that_its_parent_reads_is_left_alone(form):
    config = transformers.T5Config(vocab_size=96, d_model=128, d_ff=128, num_layers=1)
    original, ids = transformers.T5ForConditionalGeneration(config).eval(), torch.arange(8)[None]
    model = octavo.convert(copy.deepcopy(original), form)
    assert {
        name.split(".")[-1] for name, each in model.named_modules() if type(each) is nn.Linear
    } == {"wo", "lm_head"}
    got, want = (each(ids, decoder_input_ids=ids).logits.detach() for each in (model, original))
    assert (got - want).norm() < 0.3 * want.norm()


def test_routers_ties_and_shared_layers_in_a_plain_module():
    layers = {name: nn.Linear(32, 32) for name in ("gate", "up", "tied", "other", "shared")}
    layers["other"].weight = layers["tied"].weight
    experts = nn.ModuleList([nn.ModuleDict({"gate": nn.Linear(32, 32)})])
    model = octavo.convert(nn.ModuleDict(layers | {"again": layers["shared"], "experts": experts}))
    assert set(quantized_layers(model)) == {"up", "shared", "experts.0.gate"}
    assert model["again"] is model["shared"]


def test_skip_and_block():
    model = octavo.convert(make("llama"), skip=["layers.0", "self_attn", "g*_proj"], block=32)
    assert {name: each.block for name, each in quantized_layers(model).items()} == {
        "model.layers.1.mlp.up_proj": (32, 32),
        "model.layers.1.mlp.down_proj": (32, 32),
    }


@pytest.mark.parametrize("form", [*NEAR, "fp8-channel", "int8"])
def test_a_refusal_leaves_the_model_unchanged(form):
    model = make("llama")
    with pytest.raises(ValueError, match=r"skip: .* none matches 'down'"):
        octavo.convert(model, form, skip=["down"])
    with pytest.raises(ValueError, match=r"input_format: expected .* got 'int4'"):
        octavo.convert(model, form, input_format="int4")
    if form != "fp8":
        with pytest.raises(ValueError, match=f"block: expected None for {form}, got 64"):
            octavo.convert(model, form, block=64)
    model.model.layers[1].mlp.down_proj.weight.data[0, 0] = torch.nan
    with pytest.raises(ValueError, match=r"layers\.1\.mlp\.down_proj: .*expected finite"):
        octavo.convert(model, form)
    assert not quantized_layers(model)
    assert not hasattr(model.config, "quantization_config")


def test_it_warns_of_layers_that_transformers_would_misread():
    with pytest.warns(UserWarning, match="transformers misreads Conv1D"):
        octavo.convert(make("gpt2"), "int4")


@pytest.mark.parametrize(
    "alter",
    [
        lambda layer: layer.register_forward_hook(lambda _, __, y: y * 2),
        lambda layer: layer.register_forward_pre_hook(lambda _, x: x[0] * 2),
        lambda layer: setattr(layer, "forward", lambda x: x),
        lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
        parametrizations.weight_norm,
    ],
)
def test_a_layer_that_does_more_than_multiply_is_left_alone(alter):
    model = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32))
    first = model[0]
    alter(first)
    with pytest.warns(UserWarning, match="^0 stay unquantised"):
        octavo.convert(model)
    assert model[0] is first
    assert set(quantized_layers(model)) == {"1"}


class ReadsAWeight(nn.Module):
    def __init__(self):
        super().__init__()
        self.maps = nn.ModuleList([nn.Linear(64, 32)])

    def encode(self, x):
        return x @ self.maps[0].weight.to(x.dtype)


@pytest.mark.parametrize("form", ["fp8", "int8", "int4", "w4a8"])
def test_a_parent_that_takes_codes_for_values_gets_an_error(form):
    model = octavo.convert(ReadsAWeight(), form)
    with pytest.raises((RuntimeError, AttributeError), match="weight"):
        model.encode(torch.randn(4, 32))


def test_codes_can_still_be_read_and_scaled():
    layer, x = octavo.convert(ReadsAWeight(), block=64).maps[0], torch.randn(4, 64)
    values = layer.weight.float() * layer.weight_scale_inv
    assert torch.equal(x @ values.T, x @ octavo.dequantize(layer.quantized).T)
    again = octavo.QuantizedTensor(layer.weight, layer.weight_scale_inv, layer.block)
    assert type(octavo.linear(x, again)) is torch.Tensor
    with pytest.raises(RuntimeError, match="as if they were values"):
        nn.functional.linear(x, layer.weight[:5].T.float().T)


def test_a_model_within_another_module_can_be_saved(tmp_path):
    model = octavo.convert(nn.ModuleDict({"inner": make("mixtral")}), "int4")["inner"]
    model.save_pretrained(tmp_path / "whole")
    model.model.save_pretrained(tmp_path / "body")
    assert distance(octavo.from_pretrained(tmp_path / "whole", device="cpu"), model) == 0
    body, ids = octavo.from_pretrained(tmp_path / "body", device="cpu"), torch.arange(8)[None]
    assert torch.equal(body(ids).last_hidden_state, model.model(ids).last_hidden_state)


def test_transformers_knows_that_it_is_quantised_and_it_can_still_be_cast():
    model = octavo.convert(make("llama"), "int4")
    with pytest.raises(ValueError, match="purely quantized"):
        transformers.trainer_utils.validate_quantization_for_training(model)
    twin = copy.deepcopy(model)
    assert (twin.half().dtype, model.dtype) == (torch.float16, torch.float32)
    assert twin.float().dtype == torch.float32


def test_converting_unpacks_no_weight():
    with mock.patch("octavo._weight.unpack", side_effect=AssertionError):
        assert quantized_layers(octavo.convert(make("mixtral"), "int4"))
