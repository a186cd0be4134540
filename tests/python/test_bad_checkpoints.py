"""Checkpoints that are damaged or unsupported, and what Octavo says of them."""

import json
import re

import pytest
import torch

import octavo
from tiny_models import (
    distance,
    edit_config,
    edit_tensors,
    load,
    saved,
)

LAYER = "model.layers.1.mlp.down_proj"
WEIGHT, SCALES = f"{LAYER}.weight", f"{LAYER}.weight_scale_inv"


def test_an_unquantised_checkpoint_needs_a_format(tmp_path, fp8):
    original = saved("llama", tmp_path / "plain")
    assert distance(load(tmp_path / "plain", format="fp8"), octavo.convert(original)) == 0
    with pytest.raises(ValueError, match="format: expected fp8 or w4a8"):
        load(tmp_path / "plain")
    with pytest.raises(ValueError, match="already quantised"):
        load(fp8, format="w4a8")


@pytest.mark.parametrize(
    ("form", "key", "change", "complaint"),
    [
        ("fp8", SCALES, None, f"{WEIGHT}: expected its scales in {SCALES}"),
        ("fp8", SCALES, lambda x: x.T.contiguous(), f"{SCALES}: expected shape [1, 2], got [2, 1]"),
        ("fp8", SCALES, lambda x: x / 0, f"{SCALES}: expected finite"),
        ("fp8", SCALES, torch.Tensor.int, f"{SCALES}: expected bfloat16 or"),
        ("fp8", WEIGHT, lambda x: x[:64], f"{WEIGHT}: expected shape [128, 256]"),
        ("fp8", WEIGHT, lambda x: x.view(torch.float8_e5m2), f"{WEIGHT}: expected float8_e4m3fn"),
        ("fp8", WEIGHT, torch.Tensor.bfloat16, f"{WEIGHT}: expected float8_e4m3fn"),
        (
            "fp8",
            WEIGHT,
            lambda x: (x.float() * torch.nan).to(x.dtype),
            f"{WEIGHT}: expected finite",
        ),
        ("fp8", "model.norm.weight", lambda x: x[:5], "model.norm.weight: expected shape [128]"),
        ("fp8", "model.norm.weight", None, "model.norm.weight: expected this tensor"),
        ("w4a8", f"{LAYER}.s2_zeros", None, f"{LAYER}.s2_zeros: expected this tensor"),
        (
            "w4a8",
            f"{LAYER}.s2_zeros",
            lambda x: x[:1],
            f"{LAYER}.s2_zeros: expected shape [2, 128]",
        ),
        ("w4a8", f"{LAYER}.s1_scales", lambda x: x[:9], f"{LAYER}.s1_scales: expected shape"),
        (
            "w4a8",
            f"{LAYER}.s2_zeros",
            lambda x: x * 0,
            f"{LAYER}.qweight: expected code * group scale",
        ),
    ],
)
def test_a_bad_tensor_is_named_with_its_file(request, form, key, change, complaint):
    folder = request.getfixturevalue(form)
    edit_tensors(
        folder,
        lambda tensors: tensors.update({key: change(tensors[key])}) if change else tensors.pop(key),
    )
    with pytest.raises(ValueError, match=re.escape(f"{folder / 'model.safetensors'}: {complaint}")):
        load(folder)


def int_group(**weights):
    groups = {"a": {"weights": {"type": "int", "num_bits": 8} | weights}}
    return {
        "quant_method": "compressed-tensors",
        "format": "int-quantized",
        "config_groups": groups,
    }


@pytest.mark.parametrize(
    ("entries", "key"),
    [
        ({"quant_method": "bitsandbytes"}, "quant_method"),
        ({"fmt": "e5m2"}, "fmt"),
        ({"weight_block_size": [128]}, "weight_block_size"),
        ({"quant_method": "qoq", "group_size": 64}, "group_size"),
        ({"quant_method": "compressed-tensors", "format": "marlin-24"}, "format"),
        (int_group(type="codebook"), "config_groups.a.weights.type"),
        (int_group(num_bits=3), "config_groups.a.weights.num_bits"),
        (int_group(symmetric=False), "config_groups.a.weights.symmetric"),
    ],
)
def test_an_unsupported_config_is_named_with_its_key(fp8, entries, key):
    edit_config(fp8, lambda config: config["quantization_config"].update(entries))
    with pytest.raises(
        ValueError, match=re.escape(f"{fp8 / 'config.json'}: quantization_config.{key}: expected")
    ):
        load(fp8)


@pytest.mark.parametrize("name", ["model.safetensors", "config.json"])
@pytest.mark.parametrize("length", [0, 100, -9])
def test_a_truncated_file_is_named(fp8, name, length):
    (fp8 / name).write_bytes((fp8 / name).read_bytes()[:length])
    with pytest.raises(ValueError, match=re.escape(f"{fp8 / name}: expected")):
        load(fp8)


def test_only_safetensors_in_the_folder_are_read(fp8):
    (fp8 / "model.safetensors").rename(fp8 / "pytorch_model.bin")
    with pytest.raises(FileNotFoundError, match="no other kind is read"):
        load(fp8)
    for name in ("pytorch_model.bin", "../model.safetensors"):
        (fp8 / "model.safetensors.index.json").write_text(
            json.dumps({"weight_map": {WEIGHT: name}})
        )
        with pytest.raises(ValueError, match="expected a safetensors file in this folder"):
            load(fp8)


def test_no_code_from_a_checkpoint_is_run(fp8):
    (fp8 / "own.py").write_text("raise SystemExit('it ran')")
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    edit_config(
        fp8, lambda config: config.update(auto_map=classes, _attn_implementation="someone/kernel")
    )
    assert load(fp8).config._attn_implementation == "sdpa"
    edit_config(fp8, lambda config: config.update(model_type="own", architectures=["Own"]))
    with pytest.raises(ValueError, match=r"model_type: .* own code is never run"):
        load(fp8)
