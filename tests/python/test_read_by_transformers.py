"""What transformers makes, by itself, of the checkpoints that Octavo writes."""

from unittest import mock

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

import octavo
from octavo._cli import main
from tiny_models import IS_OLDEST_TRANSFORMERS, distance, load, make, quantized, settings_of
from try_architectures import read_by_transformers

pytest.importorskip("compressed_tensors")
pytestmark = pytest.mark.filterwarnings("error:transformers misreads")

WAYS = ["command", "save_pretrained"]
NEWER = pytest.mark.skipif(IS_OLDEST_TRANSFORMERS, reason="transformers 5.17 cannot read it")
# These models are fp32, and that release gives FP4's values in bf16 alone.
MXFP4, NVFP4 = (pytest.param(form, marks=NEWER) for form in ("mxfp4", "nvfp4"))


def written(model, folder, form, way="command", skip=(), input_format=None):
    out = folder / "out"
    if way == "save_pretrained":
        octavo.convert(model, form, skip=skip, input_format=input_format).save_pretrained(out)
        return out
    model.save_pretrained(folder / "plain")
    if way == "stacked source":
        save_file(model.state_dict(), folder / "plain" / "model.safetensors")
    flags = ["--format", form, *(["--skip", *skip] if skip else [])]
    flags += ["--input-format", input_format] if input_format else []
    assert main(["quantize", str(folder / "plain"), str(out), *flags]) == 0
    return out


def assert_is_read(folder, ways=(False, True)):
    ours = load(folder, input_format="none")
    for dequantize in ways:
        assert distance(read_by_transformers(folder, dequantize), ours) < 0.01


@pytest.mark.parametrize("way", [*WAYS, "stacked source"])
@pytest.mark.parametrize("form", ["fp8", "fp8-channel", "int8", "int4", MXFP4])
@pytest.mark.parametrize("kind", ["qwen3_moe", "mixtral"])
def test_experts(tmp_path, kind, form, way):
    assert_is_read(written(make(kind), tmp_path, form, way))


@pytest.mark.parametrize("form", ["int4", "mxfp4", "nvfp4"])
def test_a_usual_model_needs_no_options_and_gets_no_additions(tmp_path, form):
    out = written(make("llama").bfloat16(), tmp_path, form)
    assert distance(transformers.AutoModelForCausalLM.from_pretrained(out), load(out)) < 0.03
    assert "dequantize" not in settings_of(out)
    assert len(settings_of(out)["config_groups"]) == 1


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("form", ["fp8-channel", "int8", "int4", NVFP4])
@pytest.mark.parametrize(("kind", "skip"), [("mixtral", ["experts"]), ("olmo_hybrid", [])])
def test_unquantised_weights_that_it_joins(tmp_path, kind, skip, form, way):
    assert_is_read(written(make(kind), tmp_path, form, way, skip))


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("form", ["fp8", "fp8-channel", "int4"])
def test_llama_4s_unquantised_experts(tmp_path, form, way):
    model = make("llama4_text", intermediate_size_mlp=256)
    out = written(model, tmp_path, form, way, ["experts"])
    assert_is_read(out)
    if way == "command":
        octavo.convert(model, form, skip=["experts"], input_format="none")
        assert distance(load(out, input_format="none"), model) < 0.01
    keys = load_file(out / "model.safetensors")
    assert ("model.layers.0.feed_forward.experts.down_proj" in keys) == (form == "fp8")


@NEWER
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("kind", "form"),
    [
        ("phimoe", "int4"),  # A subclass of nn.Linear stays unquantised.
        ("falcon", "int4"),  # Its initialiser reaches for packed layers' weights.
        ("gpt2", "fp8-channel"),
        ("gpt2", "int8"),
        ("llama", "mxfp4"),  # The model is not bf16.
    ],
)
def test_layers_that_compressed_tensors_would_mistake(tmp_path, kind, form, way):
    assert_is_read(written(make(kind), tmp_path, form, way))


def test_asking_the_initialiser_draws_no_random_numbers(tmp_path):
    model = octavo.convert(make("olmo_hybrid"), "int4")
    state = torch.get_rng_state()
    model.save_pretrained(tmp_path)
    assert torch.equal(torch.get_rng_state(), state)


@NEWER
def test_layers_that_the_source_fuses(tmp_path):
    assert_is_read(written(make("hrm_text"), tmp_path, "int4"), ways=[False])


@pytest.mark.parametrize("way", WAYS)
def test_stacks_of_fp8_experts_reach_its_fp8_layers(tmp_path, way):
    with pytest.warns(UserWarning, match="transformers misreads"):  # If it dequantises them.
        out = written(make("granitemoe"), tmp_path, "fp8", way)
    with mock.patch.object(FineGrainedFP8HfQuantizer, "validate_environment"):  # It wants a GPU.
        theirs = transformers.AutoModelForCausalLM.from_pretrained(out)
    got, want = (x.model.layers[1].block_sparse_moe.experts for x in (theirs, load(out)))
    torch.testing.assert_close(got.state_dict(), want.state_dict(), rtol=0, atol=0)


def test_a_matrix_within_one_block_does_not_decide_the_blocks_side(tmp_path):
    model = make("llama", intermediate_size=192, num_key_value_heads=1, head_dim=8)
    out = written(model, tmp_path, "fp8")
    assert settings_of(out)["weight_block_size"] == [64, 64]
    assert_is_read(out)


def test_short_blocks_of_weight_only_fp8(tmp_path):
    model = make("llama", intermediate_size=200)
    assert_is_read(written(model, tmp_path, "fp8", input_format="none"))


@pytest.mark.parametrize(
    ("kind", "flags", "changes", "what"),
    [
        ("gpt2", "int4", {}, "Conv1D layers"),
        ("qwen3_moe", "nvfp4", {}, "experts that have zeros or global scales"),
        ("mixtral", "fp8 --input-format none", {}, "experts in FP8 blocks"),
        ("mixtral", "int4 --skip layers.0", {}, "unquantised weights that it joins"),
        ("granitemoe", "fp8", {}, "this architecture's experts"),
        ("hrm_text", "fp8", {}, "this architecture's fused layers"),
        ("hrm_text", "mxfp4", {}, "this model's mixed or fused layers"),
        ("llama", "fp8", {"intermediate_size": 200}, "matrices that end in a short block"),
    ],
)
def test_it_warns_of_what_is_misread(tmp_path, kind, flags, changes, what):
    with pytest.warns(UserWarning, match=f"transformers misreads {what}"):
        quantized(kind, tmp_path, "--format", *flags.split(), **changes)
