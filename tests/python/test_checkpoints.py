"""Loading checkpoints as other programs write them."""

import copy
import json
import warnings
from unittest import mock

import pytest
import torch
import transformers
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import octavo
from octavo._cli import main
from tiny_models import (
    CONFIGS,
    IS_OLDEST_TRANSFORMERS,
    distance,
    edit_config,
    edit_tensors,
    input_formats,
    load,
    make,
    quantized,
    quantized_layers,
    saved,
    twin,
)

LAYER = "model.layers.1.mlp.down_proj"
WEIGHT, SCALES = f"{LAYER}.weight", f"{LAYER}.weight_scale_inv"


def assert_same_weights(model, other):
    """`other` is unquantised, and holds what another program takes the weights to be."""
    assert quantized_layers(model)
    torch.testing.assert_close(
        twin(model, other).state_dict(), other.state_dict(), rtol=1e-6, atol=0
    )
    assert distance(model, other) < 0.08


def loaded_by_transformers(folder):
    settings = json.loads((folder / "config.json").read_text())["quantization_config"]
    config = transformers.FineGrainedFP8Config(**settings | {"dequantize": True})
    return transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=config)


@pytest.mark.parametrize("form", ["fp8", "w4a8"])
@pytest.mark.parametrize("kind", CONFIGS)
def test_split_files_hold_what_conversion_in_memory_gives(tmp_path, device, kind, form):
    original, out = quantized(kind, tmp_path, "--format", form, max_shard_size="300KB")
    assert len(list(out.glob("*.safetensors"))) > 2
    model, converted = load(out, device=device), octavo.convert(original.to(device), form)
    assert set(quantized_layers(model)) == set(quantized_layers(converted))
    # A GPU that quantises for the command may round a tie between two searched ranges otherwise.
    assert distance(model, converted) <= (
        0.02 if form == "w4a8" and torch.cuda.is_available() else 0
    )


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("llama", {}),
        ("llama", {"intermediate_size": 192}),
        ("gpt2", {}),
        ("qwen3_moe", {}),
        ("mixtral", {}),
    ],
)
def test_transformers_loads_our_fp8_and_agrees(tmp_path, kind, changes):
    _, out = quantized(kind, tmp_path, **changes)
    assert_same_weights(load(out), loaded_by_transformers(out))


def test_experts_whose_width_cuts_a_block(tmp_path):
    original, out = quantized("qwen3_moe", tmp_path, "--block", "128", moe_intermediate_size=192)
    gate_up, _ = load(out).model.layers[0].mlp.experts.quantized
    halves = original.model.layers[0].mlp.experts.gate_up_proj.chunk(2, 1)
    want = torch.cat([octavo.dequantize(octavo.quantize(each, (128, 128))) for each in halves], 1)
    assert gate_up.block == (64, 128)
    assert torch.equal(octavo.dequantize(gate_up), want)


@pytest.mark.parametrize("form", ["fp8", "w4a8", "int8"])
def test_experts_that_are_stored_stacked(tmp_path, form):
    original = saved("qwen3_moe", tmp_path / "plain")
    save_file(original.state_dict(), tmp_path / "plain" / "model.safetensors")
    assert main(["quantize", str(tmp_path / "plain"), str(tmp_path / "out"), "--format", form]) == 0
    assert distance(load(tmp_path / "out"), octavo.convert(original, form)) < 0.02


@pytest.mark.parametrize("scale_fmt", ["float", "ue8m0"])
@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
def test_fp8_from_transformers_own_quantiser(tmp_path, monkeypatch, kind, scale_fmt):
    from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

    original = saved(kind, tmp_path / "plain")
    # It asks for a GPU, but needs one only to multiply.
    monkeypatch.setattr(FineGrainedFP8HfQuantizer, "validate_environment", lambda *_, **__: None)
    config = transformers.FineGrainedFP8Config(scale_fmt=scale_fmt)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "plain", quantization_config=config
    )
    theirs.save_pretrained(tmp_path / "out")
    ours = load(tmp_path / "out")
    got, want = (
        {key: x.float() for key, x in each.state_dict().items()} for each in (ours, theirs)
    )
    torch.testing.assert_close(got, want, rtol=0, atol=0)
    assert distance(ours, original) < 0.15


@pytest.mark.parametrize(
    ("preset", "inputs"),
    [
        ("FP8_BLOCK", "fp8"),
        ("FP8_DYNAMIC", "fp8"),
        ("FP8", "fp8"),
        ("FP8_DYNAMIC", "none"),
        ("W8A8", "int8"),
    ],
)
def test_8_bits_from_compressed_tensors(tmp_path, preset, inputs):
    compressors = pytest.importorskip("compressed_tensors.compressors")
    from compressed_tensors import quantization

    original = make("llama")
    model = copy.deepcopy(original).bfloat16()
    groups = {"group_0": quantization.preset_name_to_scheme(preset, ["Linear"])}
    if inputs == "none":
        groups["group_0"].input_activations = None
    quantization.apply_quantization_config(
        model,
        quantization.QuantizationConfig(config_groups=groups, ignore=["lm_head", "re:.*o_proj"]),
    )
    scaled = {name: each for name, each in model.named_modules() if hasattr(each, "weight_scale")}
    for layer in scaled.values():  # Calibration is another library's job.
        largest = 127 if preset == "W8A8" else 448
        layer.weight_scale.data.uniform_(1, 3).mul_(layer.weight.data.abs().max() / largest)
        if hasattr(layer, "input_scale"):
            layer.input_scale.data.fill_(1)
    compressor = compressors.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)

    ours = load(tmp_path, dtype=torch.float32)
    assert set(quantized_layers(ours)) == set(scaled)
    assert input_formats(ours) == {inputs}
    compressor.decompress_model(model)
    for name, layer in quantized_layers(ours).items():
        assert torch.equal(
            octavo.dequantize(layer.quantized, torch.bfloat16), model.get_submodule(name).weight
        )
    assert distance(ours, original) < 0.15


@pytest.mark.parametrize(
    ("form", "inputs"),
    [("fp8", "none"), ("fp8-channel", "fp8"), ("int8", "int8"), ("int8", "none")],
)
def test_compressed_tensors_loads_our_8_bits_and_agrees(tmp_path, form, inputs):
    pytest.importorskip("compressed_tensors")
    _, out = quantized("llama", tmp_path, "--format", form, "--input-format", inputs)
    config = transformers.CompressedTensorsConfig(dequantize=True)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(out, quantization_config=config)
    ours = load(out)
    assert input_formats(ours) == {inputs}
    assert len(quantized_layers(ours)) == 14
    for name, layer in quantized_layers(ours).items():
        assert torch.equal(octavo.dequantize(layer.quantized), theirs.get_submodule(name).weight)


@pytest.mark.parametrize("kind", ["gpt2", "qwen3_moe"])
def test_the_command_writes_the_int8_that_conversion_gives(tmp_path, kind):
    original, out = quantized(kind, tmp_path, "--format", "int8")
    got, want = load(out).state_dict(), octavo.convert(original, "int8").state_dict()
    torch.testing.assert_close(got, want, rtol=0, atol=0)


@pytest.mark.parametrize("form", ["fp8", "w4a8"])
def test_input_format_overrules_the_config(tmp_path, form):
    original, folder = quantized("llama", tmp_path, "--format", form)
    model = load(folder, input_format="none")
    assert input_formats(model) == {"none"}
    exact = twin(model, original)
    assert distance(model, exact) < min(0.01, distance(load(folder), exact) / 2)
    with pytest.raises(ValueError, match=r"input_format: expected .* got 'bf16'"):
        load(folder, input_format="bf16")


def test_a_group_that_names_a_layer_decides_its_inputs(tmp_path):
    _, out = quantized("llama", tmp_path, "--format", "fp8-channel")

    def add_a_group(config):
        groups = config["quantization_config"]["config_groups"]
        groups["group_1"] = groups["group_0"] | {"targets": [LAYER], "input_activations": None}

    edit_config(out, add_a_group)
    layers = quantized_layers(load(out))
    assert [name for name, each in layers.items() if each.input_format == "none"] == [LAYER]


def test_int8_codes_need_their_scales_and_their_config(tmp_path):
    _, out = quantized("llama", tmp_path, "--format", "int8")
    edit_tensors(out, lambda tensors: tensors.pop(f"{WEIGHT}_scale"))
    with pytest.raises(ValueError, match=f"{WEIGHT}: expected its scales"):
        load(out)
    edit_config(out, lambda config: config.pop("quantization_config"))
    with pytest.raises(ValueError, match=r"expected floating-point values, got torch\.int8"):
        load(out, format="fp8")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e8m0fnu, torch.uint8])
def test_narrow_scales(fp8, dtype):
    want = torch.tensor([[2.0**-11, 2.0**-12]])
    stored = want.to(torch.float8_e8m0fnu).view(dtype) if dtype == torch.uint8 else want.to(dtype)
    edit_tensors(fp8, lambda tensors: tensors.update({SCALES: stored}))
    assert torch.equal(load(fp8).get_submodule(LAYER).weight_scale_inv, want)


def test_scales_with_their_axes_of_length_1_dropped(fp8):
    want = load(fp8)
    edit_tensors(
        fp8, lambda tensors: tensors.update({key: x.squeeze() for key, x in tensors.items()})
    )
    assert distance(load(fp8), want) == 0


def test_a_weight_and_its_scales_in_different_files(fp8):
    want, tensors = load(fp8), load_file(fp8 / "model.safetensors")
    places = {key: f"{'scales' if 'scale' in key else 'rest'}.safetensors" for key in tensors}
    for file in set(places.values()):
        save_file({key: tensors[key] for key in places if places[key] == file}, fp8 / file)
    (fp8 / "model.safetensors").unlink()
    (fp8 / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    assert distance(load(fp8), want) == 0
    (fp8 / "scales.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match=r"scales\.safetensors: expected this file"):
        load(fp8)


def test_skipped_modules_and_tied_weights(tmp_path):
    original, out = quantized("qwen3_moe", tmp_path, "--skip", "layers.0", tie_word_embeddings=True)
    model = load(out, dtype=torch.bfloat16)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    for name, parameter in original.model.layers[0].named_parameters():
        assert torch.equal(model.model.layers[0].get_parameter(name), parameter.bfloat16())
    assert (
        "model.layers.0.mlp.experts" in model.config.quantization_config["modules_to_not_convert"]
    )
    assert distance(model, twin(model, original)) < 0.08


def test_tied_weights_that_are_stored_with_different_values_come_apart(fp8):
    want = load(fp8)
    edit_config(fp8, lambda config: config.update(tie_word_embeddings=True))
    assert distance(load(fp8), want) == 0


def test_a_table_that_the_model_never_saves(tmp_path):
    sizes = {
        f"{side}_{key}": size
        for side in ("encoder", "decoder")
        for key, size in [("layers", 1), ("ffn_dim", 64)]
    }
    config = transformers.MarianConfig(
        vocab_size=96, d_model=64, pad_token_id=0, decoder_start_token_id=0, **sizes
    )
    original = transformers.MarianMTModel(config)
    original.save_pretrained(tmp_path)
    key = "model.decoder.embed_positions.weight"
    assert key not in load_file(tmp_path / "model.safetensors")
    assert torch.equal(load(tmp_path, format="fp8").get_parameter(key), original.get_parameter(key))


def test_a_stale_index_and_a_nested_config(fp8):
    want = load(fp8)
    (fp8 / "model.safetensors.index.json").write_text(
        json.dumps({"weight_map": {WEIGHT: "gone.safetensors"}})
    )
    edit_config(
        fp8,
        lambda config: config.update(
            part={"quantization_config": config.pop("quantization_config")}
        ),
    )
    assert distance(load(fp8), want) == 0


def test_a_setting_that_the_model_refuses_is_named_with_its_file(fp8):
    edit_config(fp8, lambda config: config.update(hidden_act="wiggle"))
    with pytest.raises(ValueError, match=r"config\.json: expected settings .*wiggle"):
        load(fp8)


def test_a_type_of_model_that_only_its_architecture_identifies(tmp_path):
    _, out = quantized("deepseek_v3", tmp_path)
    want = load(out)
    edit_config(out, lambda config: config.update(model_type="kimi_k2"))
    assert distance(load(out), want) == 0


@pytest.mark.parametrize(
    "settings",
    [
        {"quant_method": "fp8"},
        {"quant_method": "fp8", "fmt": "float8_e4m3fn", "weight_block_size": [128, 128]},
        {
            "quant_method": "compressed-tensors",
            "format": "float-quantized",
            "config_groups": {
                "a": {
                    "weights": {"type": "float", "strategy": "block", "block_structure": "128x128"}
                }
            },
        },
    ],
)
def test_other_ways_to_say_block_fp8(fp8, settings):
    want = load(fp8, input_format="none")
    edit_config(fp8, lambda config: config.update(quantization_config=settings))
    if "config_groups" in settings:
        edit_tensors(
            fp8, lambda x: x.update({key.removesuffix("_inv"): x.pop(key) for key in [*x]})
        )
    assert distance(load(fp8, input_format="none"), want) == 0


def test_fbgemms_fp8(tmp_path):
    _, out = quantized("llama", tmp_path, "--format", "fp8-channel")
    want = load(out)
    edit_config(
        out, lambda config: config.update(quantization_config={"quant_method": "fbgemm_fp8"})
    )
    assert distance(load(out), want) == 0


@pytest.mark.parametrize("kind", ["qwen3_moe", "mixtral", "granitemoe"])
def test_experts_whose_codes_are_split_or_renamed_and_whose_scales_are_not(tmp_path, kind):
    """Octavo 0.1's `save_pretrained` wrote these."""
    model = octavo.convert(make(kind))
    del model.hf_quantizer, model._weight_conversions, model.save_pretrained
    model.save_pretrained(tmp_path)
    keys = load_file(tmp_path / "model.safetensors")
    # The oldest transformers takes the scales along, and drops their axes of length 1.
    assert IS_OLDEST_TRANSFORMERS or any(x.endswith("experts.down_proj_scale_inv") for x in keys)
    assert not any(key.endswith("experts.down_proj") for key in keys)
    assert distance(load(tmp_path), model) == 0


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_tensors_that_are_renamed_take_the_type_that_is_asked_for(tmp_path, dtype):
    model = octavo.convert(make("mixtral").bfloat16(), input_format="none")
    model.save_pretrained(tmp_path)
    assert "model.layers.0.block_sparse_moe.gate.weight" in load_file(
        tmp_path / "model.safetensors"
    )
    loaded = load(tmp_path, dtype=dtype)
    assert {each.dtype for each in loaded.parameters()} == {dtype}
    assert distance(loaded, model.to(dtype)) < 0.01


def test_unused_tensors_are_named_in_a_warning(fp8):
    harmless = {f"{LAYER}.input_scale": torch.ones(1), f"{LAYER}.bias": torch.zeros(128)}
    edit_tensors(fp8, lambda tensors: tensors.update(harmless))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*no place")
        load(fp8)
    edit_tensors(fp8, lambda tensors: tensors[f"{LAYER}.bias"].fill_(1))
    with pytest.warns(UserWarning, match=f"the model has no place for {LAYER}.bias$"):
        load(fp8)
    edit_config(fp8, lambda config: config.update(num_hidden_layers=1))
    with pytest.warns(UserWarning, match=r"no place for model\.layers\.1\..* more"):
        load(fp8)


def test_each_file_is_opened_once_whatever_the_order_of_its_tensors(fp8):
    tensors = load_file(fp8 / "model.safetensors")
    (fp8 / "model.safetensors").unlink()
    for name in ("scales", "rest"):
        own = {key: x for key, x in tensors.items() if ("scale" in key) == (name == "scales")}
        save_file(own, fp8 / f"{name}.safetensors")
    with mock.patch("octavo._formats.files.safe_open", wraps=safe_open) as opened:
        load(fp8)
    assert opened.call_count == 2


def test_transformers_own_options(fp8):
    want = load(fp8)
    assert load(fp8, attn_implementation="eager").config._attn_implementation == "eager"
    assert distance(octavo.from_pretrained(fp8, device_map="cpu", revision="main"), want) == 0
    with mock.patch("huggingface_hub.snapshot_download", return_value=fp8) as download:
        load("someone/model", revision="v2")
    assert download.call_args.kwargs["revision"] == "v2"
    with pytest.raises(ValueError, match=r"^(?!.*config\.json).*attn_implementation"):
        load(fp8, attn_implementation="wiggle")
    with pytest.raises(ValueError, match="device: expected None beside a device_map"):
        load(fp8, device_map="cpu")
    with pytest.raises(ValueError, match=r"^device_map: .* cannot be offloaded"):
        octavo.from_pretrained(fp8, device_map={"model": "cpu", "lm_head": "disk"})


def test_a_model_on_several_devices_keeps_the_hooks_that_move_its_inputs(fp8):
    pytest.importorskip("accelerate")
    want = load(fp8)
    places = {name: "cpu:0" for name, _ in want.named_children()} | {LAYER: "cpu:1"}
    # PyTorch takes these two names for the CPU, but accelerate would try to move between them.
    with mock.patch("accelerate.utils.modeling.check_device_same", return_value=True):
        model = octavo.from_pretrained(fp8, device_map=places)
    layer = model.get_submodule(LAYER)
    assert isinstance(layer, octavo.nn.Fp8Linear)
    assert layer._hf_hook.execution_device == "cpu:1"
    assert distance(model, want) == 0


def test_one_file_beside_several_is_warned_of(tmp_path, fp8):
    load(fp8).save_pretrained(fp8, max_shard_size="100KB")
    with pytest.warns(UserWarning, match="model.safetensors is read, and not the files"):
        load(fp8)


def test_json_with_a_byte_order_mark_and_crlf(fp8):
    want = load(fp8)
    for path in fp8.glob("*.json"):
        path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert distance(load(fp8), want) == 0


def test_qserve_with_no_config_entry_and_per_channel_weights(w4a8):
    weight = octavo.quantize_int4(torch.randn(128, 256) / 20, None)

    def per_channel(tensors):
        del tensors[f"{LAYER}.s2_scales"], tensors[f"{LAYER}.s2_zeros"]
        tensors.update(octavo.nn.W4A8Linear.from_quantized(weight).state_dict(prefix=f"{LAYER}."))

    edit_tensors(w4a8, per_channel)
    edit_config(w4a8, lambda config: config.pop("quantization_config"))
    layers = quantized_layers(load(w4a8))
    assert len(layers) == 14
    assert torch.equal(octavo.dequantize(layers[LAYER].quantized), octavo.dequantize(weight))
