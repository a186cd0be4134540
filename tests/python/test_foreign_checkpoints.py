"""Each family of published checkpoints, as the formats' own packages pack and unpack them."""

import importlib.metadata
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

import octavo
from tiny_models import (
    FOREIGN,
    distance,
    edit_config,
    edit_tensors,
    input_formats,
    load,
    quantized_layers,
    twin,
)

LAYER = "model.layers.1.mlp.down_proj"
EXPERT = "model.layers.1.mlp.experts.2.up_proj"


@pytest.fixture(scope="session")
def foreign(tmp_path_factory):
    for package in ("auto-round", "compressed-tensors", "nvidia-modelopt"):
        if not any(importlib.metadata.distributions(name=package)):
            pytest.skip(f"needs {package}")
    folder = tmp_path_factory.mktemp("foreign")
    program = Path(__file__).with_name("foreign_checkpoints.py")
    subprocess.run([sys.executable, program, folder], check=True)
    return folder


@pytest.fixture
def copy_of(foreign, tmp_path):
    return lambda name: shutil.copytree(foreign / name, tmp_path / name)


def formats(model):
    weights = [each.quantized for each in quantized_layers(model).values()]
    flat = [x for each in weights for x in (each if isinstance(each, tuple) else [each])]
    return {getattr(each, "format", "fp8") for each in flat}


def settings(change):
    return lambda config: change(config["quantization_config"])


@pytest.mark.parametrize("name", FOREIGN)
def test_it_has_the_packages_own_values(foreign, device, name):
    model = load(foreign / name, device=device, input_format="none")
    want = transformers.AutoModelForCausalLM.from_pretrained(foreign / name / "values")
    assert formats(model) == set(FOREIGN[name][1].split())
    left = {key for key, x in model.named_parameters() if x.dim() > 1 and "bias" not in key}
    assert not [key for key in left if "proj" in key and "gpt-oss" not in name]
    # compressed-tensors gives FP4's values in bf16.
    tolerance = 2**-8 if "ct-" in name and "fp4" in name else 1e-6
    torch.testing.assert_close(
        twin(model, want).state_dict(), want.state_dict(), rtol=tolerance, atol=0
    )
    assert distance(model, want) < 0.01


@pytest.mark.filterwarnings("ignore:transformers misreads")
@pytest.mark.parametrize("name", FOREIGN)
def test_whatever_loads_is_saved_and_loads_again(foreign, tmp_path, name):
    model = load(foreign / name, input_format="none")
    model.save_pretrained(tmp_path)
    again = load(tmp_path)
    assert formats(again) == formats(model)
    # A global scale is saved as its reciprocal, which can move its last bit.
    assert distance(again, model) <= (1e-5 if name == "modelopt-mixed" else 0)


@pytest.mark.parametrize("name", ["gptq", "gptq-v2-channel", "ct-mxfp4-and-mxfp8", "w4afp8"])
def test_transformers_reads_what_was_loaded_and_saved(foreign, tmp_path, name):
    model = load(foreign / name, input_format="none")
    model.save_pretrained(tmp_path)
    config = transformers.CompressedTensorsConfig(dequantize=True)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=config)
    assert distance(theirs, model) < 0.01


@pytest.mark.parametrize(
    ("name", "want"),
    [
        ("gptq", {"none"}),
        ("modelopt-blocks", {"none"}),
        ("modelopt-mixed", {"fp8", "none"}),
        ("w4afp8", {"fp8"}),
        ("fp4-experts", {"fp8"}),
    ],
)
def test_inputs_are_quantised_only_if_the_config_says_so(foreign, name, want):
    assert input_formats(load(foreign / name)) == want


def test_gptqs_zeros_of_0_borrow_from_their_neighbours(copy_of):
    folder, zeros = copy_of("gptq"), [0, 15, 0, 1, 8, 0, 15, 7]
    word = sum(zero << 4 * place for place, zero in enumerate(zeros)) - 0x1111_1111
    edit_tensors(folder, lambda tensors: tensors[f"{LAYER}.qzeros"].fill_(word))
    assert load(folder).get_submodule(LAYER).quantized.zeros[:8, 0].tolist() == zeros


def test_symmetric_gptq_that_names_the_wrong_version(copy_of):
    folder = copy_of("gptq-8-bit-and-dynamic")
    want = load(folder)
    edit_config(folder, settings(lambda each: each.update(checkpoint_format="gptq_v2")))
    assert distance(load(folder), want) == 0


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("gptq", "quantize_config.json"),
        ("awq-mixtral", "quant_config.json"),
        ("modelopt-mixed", "hf_quant_config.json"),
    ],
)
def test_settings_in_a_file_of_their_own(copy_of, name, file):
    folder, moved = copy_of(name), {}
    want = load(folder)
    edit_config(folder, lambda config: moved.update(config.pop("quantization_config")))
    moved.pop("quant_method", None)
    content = {"quantization": moved} if name == "modelopt-mixed" else moved
    (folder / file).write_text(json.dumps(content))
    assert distance(load(folder), want) == 0


def test_compressed_tensors_early_zeros_which_are_signed_and_not_packed(copy_of):
    folder = copy_of("ct-int4-zeros")
    want = load(folder)
    zeros = want.get_submodule(LAYER).quantized.zeros.to(torch.int8) - 8
    edit_tensors(folder, lambda tensors: tensors.update({f"{LAYER}.weight_zero_point": zeros}))
    assert distance(load(folder), want) == 0


def test_experts_that_no_one_stack_holds_are_dequantised(copy_of):
    folder = copy_of("gptq-act-order-experts")
    before, g_idx = load(folder).model.layers[1].mlp.experts, f"{EXPERT}.g_idx"
    edit_tensors(folder, lambda tensors: tensors.update({g_idx: tensors[g_idx].flip(0)}))
    with pytest.warns(UserWarning, match=r"layers\.1\.mlp\.experts\.down_proj are dequantised"):
        model = load(folder)
    assert isinstance(model.model.layers[0].mlp.experts, octavo.nn.QuantizedExperts)
    differs = model.model.layers[1].mlp.experts.gate_up_proj != octavo.dequantize(
        before.quantized[0]
    )
    assert differs.unflatten(1, (2, -1)).flatten(2).any(-1).nonzero().tolist() == [[2, 1]]


def test_gpt_oss_has_its_gate_and_biases_in_one_call(foreign):
    layer = load(foreign / "gpt-oss").model.layers[0].mlp.experts
    gate = octavo.Gate("silu", "interleaved", alpha=1.702, up_offset=1.0)
    assert (layer.gate, layer.limit, layer.activation) == (gate, 7.0, None)
    assert [each.shape for each in layer.biases] == [each.shape[:2] for each in layer.quantized]


@pytest.mark.parametrize(
    ("name", "entries", "key"),
    [
        ("gptq", {"bits": 3}, "bits"),
        ("gptq", {"checkpoint_format": "marlin"}, "checkpoint_format"),
        ("gptq", {"dynamic": {"x": {"bits": 2}}}, "dynamic.x.bits"),
        ("gptq", {"group_size": 0}, "group_size"),
        ("auto-round", {"data_type": "mx_fp"}, "data_type"),
        ("awq-mixtral", {"version": "gemv"}, "version"),
        ("awq-mixtral", {"zero_point": False}, "zero_point"),
        ("modelopt-blocks", {"quant_algo": "W4A16_AWQ"}, "quant_algo"),
        ("ct-int4-zeros", {"transform_config": {"config_groups": {}}}, "transform_config"),
        ("ct-int4-zeros", {"sparsity_config": {"format": "sparse-24"}}, "sparsity_config.format"),
    ],
)
def test_what_cannot_be_multiplied_is_refused_by_its_key(copy_of, name, entries, key):
    folder = copy_of(name)
    edit_config(folder, settings(lambda each: each.update(entries)))
    with pytest.raises(ValueError, match=re.escape(f"config.json: quantization_config.{key}: exp")):
        load(folder)


@pytest.mark.parametrize(
    ("name", "key", "change", "complaint"),
    [
        ("gptq", f"{LAYER}.qzeros", None, "this tensor"),
        ("gptq", f"{LAYER}.scales", lambda x: x[:3], "shape [4, 128], got [3, 128]"),
        ("gptq", f"{LAYER}.scales", lambda x: x / 0, "finite scales"),
        ("gptq", f"{LAYER}.qweight", torch.Tensor.long, "int32"),
        ("gptq", f"{LAYER}.act.scales", lambda _: torch.ones(256), "no such tensor"),
        ("gptq-8-bit-and-dynamic", f"{LAYER}.qzeros", lambda x: x - 1, "symmetric 8-bit"),
        ("gptq-act-order-experts", f"{EXPERT}.g_idx", lambda x: x + 1, "one of the 4 groups"),
        ("ct-int4-zeros", f"{LAYER}.weight_zero_point", None, "this tensor"),
        ("ct-int4-zeros", f"{LAYER}.weight_packed", lambda x: x[:, 1:], "codes for shape"),
        ("ct-nvfp4-experts", f"{EXPERT}.weight_global_scale", lambda x: x * 0, "a scale that can"),
        ("ct-mxfp4-and-mxfp8", f"{EXPERT}.weight_scale", lambda x: x | 255, "bytes up to 254"),
        ("modelopt-mixed", f"{EXPERT}.weight", None, "this tensor"),
        ("modelopt-mixed", f"{EXPERT}.weight", lambda x: x[:64], "shape [128, 128] as other"),
        ("modelopt-mixed", f"{EXPERT}.weight_scale_2", None, "this tensor"),
        ("modelopt-mixed", f"{EXPERT}.pre_quant_scale", lambda _: torch.ones(128), "no such"),
        ("gpt-oss", "model.layers.0.mlp.experts.down_proj_blocks", lambda x: x[1:], "shape [4, "),
    ],
)
def test_a_bad_tensor_is_named_with_its_file(copy_of, name, key, change, complaint):
    folder = copy_of(name)

    def edit(tensors):
        old = tensors.pop(key, None)
        if change:
            tensors[key] = change(old).contiguous()

    edit_tensors(folder, edit)
    with pytest.raises(ValueError, match=re.escape(f"safetensors: {key}: expected {complaint}")):
        load(folder)


def test_codes_with_no_config_and_experts_with_no_up(copy_of):
    folder = copy_of("awq-mixtral")
    edit_tensors(folder, lambda tensors: [tensors.pop(x) for x in [*tensors] if ".w3." in x])
    with pytest.raises(ValueError, match=r"w1\.qweight: expected both gate and up"):
        load(folder)
    edit_config(folder, lambda config: config.pop("quantization_config"))
    with pytest.raises(ValueError, match="qweight: expected a quantization_config"):
        load(folder)
