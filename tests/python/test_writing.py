"""What `octavo quantize` and `save_pretrained` write, and how Octavo reads it."""

import pytest
import torch
import transformers
from safetensors.torch import load_file

import octavo
from octavo._cli import main
from tiny_models import (
    DECODER,
    distance,
    edit_tensors,
    load,
    logits,
    make,
    quantized,
    quantized_layers,
    settings_of,
)

FOUR_BIT = ["int4", "mxfp4", "nvfp4"]


@pytest.mark.filterwarnings("ignore:transformers misreads")
@pytest.mark.parametrize("form", FOUR_BIT)
@pytest.mark.parametrize("kind", ["llama", "gpt2", "mixtral", "granitemoe", "hrm_text"])
def test_every_way_to_quantise_gives_the_same_model(tmp_path, kind, form):
    original, out = quantized(kind, tmp_path, "--format", form)
    want, model = logits(original), octavo.convert(original, form)
    model.save_pretrained(tmp_path / "saved")
    assert 0 < (logits(model) - want).norm() < 0.5 * want.norm()
    for other in (load(out), load(tmp_path / "saved"), load(tmp_path / "plain", format=form)):
        assert set(quantized_layers(other)) == set(quantized_layers(model))
        assert distance(other, model) == 0


def test_int4_has_zeros_and_groups_of_32_but_its_experts_are_symmetric(tmp_path):
    _, out = quantized("qwen3_moe", tmp_path, "--format", "int4")
    groups = settings_of(out)["config_groups"].values()
    assert [(x["weights"]["group_size"], x["weights"]["symmetric"]) for x in groups] == [
        (32, False),
        (32, True),
    ]


def test_matrices_that_engines_fuse_have_one_global_scale(tmp_path):
    _, out = quantized("llama", tmp_path, "--format", "nvfp4", max_shard_size="100KB")
    tensors = {x: y for path in out.glob("*.safetensors") for x, y in load_file(path).items()}
    for parts in (["self_attn.q", "self_attn.k", "self_attn.v"], ["mlp.gate", "mlp.up"]):
        keys = (f"model.layers.0.{part}_proj.weight_global_scale" for part in parts)
        assert len({float(tensors[key]) for key in keys}) == 1


@pytest.mark.parametrize("way", ["command", "save_pretrained"])
@pytest.mark.parametrize(("kind", "skip"), [("qwen3_moe", "layers.0"), ("mixtral", "experts")])
def test_the_config_lists_every_matrix_that_is_stored_unquantised(tmp_path, kind, skip, way):
    original, out = quantized(kind, tmp_path, "--skip", skip)
    if way == "save_pretrained":
        octavo.convert(original, skip=[skip]).save_pretrained(out)
    tensors = load_file(out / "model.safetensors")
    layers = {x.removesuffix(".weight"): y for x, y in tensors.items() if x.endswith(".weight")}
    plain = {name for name, x in layers.items() if x.dim() == 2 and x.element_size() > 1}
    assert any(name.endswith(".gate") for name in plain)
    assert set(settings_of(out)["modules_to_not_convert"]) & set(layers) == plain


def test_a_layer_with_a_short_last_group_stays_unquantised(tmp_path):
    with pytest.warns(UserWarning, match=r"layers\.1\.mlp\.down_proj stay unquantised"):
        _, out = quantized("llama", tmp_path, "--format", "int4", intermediate_size=200)
    assert len(quantized_layers(load(out))) == 12


@pytest.mark.filterwarnings("ignore:transformers misreads")
def test_blocks_that_the_experts_width_cuts_are_saved_whole(tmp_path):
    model = octavo.convert(make("qwen3_moe", moe_intermediate_size=192), block=128)
    model.save_pretrained(tmp_path)
    assert settings_of(tmp_path)["weight_block_size"] == [128, 128]
    assert distance(load(tmp_path), model) == 0


@pytest.mark.filterwarnings("ignore:transformers misreads")
@pytest.mark.parametrize("form", ["fp8", "int4", "w4a8"])
@pytest.mark.parametrize("width", [64, 96])
def test_experts_that_are_stored_transposed(tmp_path, form, width):
    """With a width of 64 `gate_up_proj` is square, and transformers then takes it as it is."""
    text = DECODER | {"moe_intermediate_size": width, "num_experts": 3, "num_experts_per_tok": 3}
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "out_hidden_size": 128}
    config = transformers.Qwen3VLMoeConfig(text_config=text, vision_config=vision)
    transformers.Qwen3VLMoeForConditionalGeneration(config).save_pretrained(tmp_path / "plain")

    def store_as_published(tensors):
        for key, x in tensors.items():
            if key.endswith("experts.down_proj") or key.endswith("experts.gate_up_proj"):
                rows = width if key.endswith("down_proj") else 128
                tensors[key] = x if x.shape[1] == rows else x.mT.contiguous()

    edit_tensors(tmp_path / "plain", store_as_published)
    original = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path / "plain")
    model = octavo.convert(original, form)
    model.save_pretrained(tmp_path / "saved")
    assert main(["quantize", str(tmp_path / "plain"), str(tmp_path / "out"), "--format", form]) == 0
    assert distance(load(tmp_path / "saved"), model) == 0
    assert distance(load(tmp_path / "plain", format=form), model) == 0
    assert distance(load(tmp_path / "out"), model) < 0.02


def test_a_model_is_saved_over_the_files_that_it_came_from(tmp_path):
    _, out = quantized("mixtral", tmp_path, "--format", "int4")
    model = load(out)
    want = logits(model)
    for _ in range(2):
        model.save_pretrained(out)
        assert torch.equal(logits(load(out)), want)
    assert torch.equal(logits(model), want)


@pytest.mark.parametrize("form", ["fp8", "int4"])
def test_a_state_dict_that_is_given_is_the_one_saved(tmp_path, form):
    model, other = (octavo.convert(make("mixtral"), form) for _ in range(2))
    want = logits(model)
    model.save_pretrained(tmp_path, state_dict=other.state_dict())
    assert distance(load(tmp_path), other) == 0
    assert torch.equal(logits(model), want)


@pytest.mark.parametrize("form", ["fp8", "int4"])
def test_a_layer_with_two_names(tmp_path, form):
    model = make("llama")
    model.model.layers[1].mlp = model.model.layers[0].mlp
    octavo.convert(model, form).save_pretrained(tmp_path)
    assert distance(load(tmp_path), model) == 0


def test_qserves_layers_beside_others(tmp_path):
    model = octavo.convert(make("llama"))
    model.lm_head = octavo.nn.W4A8Linear.from_linear(model.lm_head)
    model.save_pretrained(tmp_path)
    assert distance(load(tmp_path), model) == 0
