"""The plug-in, inside SGLang's own model runner, models and loaders."""

import pytest
import torch
import transformers
from safetensors.torch import load_file

pytest.importorskip("sglang", reason="`make test-serving` installs SGLang")

import tiny_models
from octavo._cli import main
from served import (
    DOWN,
    LAYERS,
    QUANTISED_INPUTS,
    SIZES,
    add_what_transformers_needs,
    assert_holds,
    assert_traces_once,
    bytes_of,
    distance,
    edited,
    multiply,
    quantises_inputs,
    reference,
)
from sglang_workers import (
    REFUSED,
    REPACKED,
    SERVED,
    assert_generates,
    built,
    expected_logits,
    serve,
    tensors_of,
)

MOE = {"num_experts_per_tok": 4}
# What each architecture's config needs. The experts are left unquantised.
MODELS = {
    "gemma2": {"head_dim": 64, "hidden_act": "gelu_pytorch_tanh"},
    "gemma3_text": {"head_dim": 64},
    "glm4": {"head_dim": 64},
    "granite": {"attention_multiplier": 1 / 8},
    "llama": {},
    "mistral": {},
    "mixtral": MOE | {"num_local_experts": 4},
    "olmo2": {},
    "phi3": {},
    "qwen2": {},
    "qwen3": {"head_dim": 64},
    "qwen3_moe": MOE | {"num_experts": 4, "moe_intermediate_size": 128},
}


@pytest.mark.parametrize("name", SERVED)
@torch.no_grad()
def test_it_serves_the_checkpoints_values(checkpoint, name):
    want, served = reference(checkpoint(name)), serve(checkpoint(name))
    assert len(served.taken()) == LAYERS
    for path, layer in served.linear_layers().items():
        assert_holds(layer, path, want)
    limit = 0.1 if name in QUANTISED_INPUTS else 0.02
    assert distance(served.logits(), expected_logits(want)) < limit


@pytest.mark.parametrize("name", sorted(REFUSED))
def test_what_sglang_itself_refuses(checkpoint, name):
    with pytest.raises((NotImplementedError, ValueError), match=r"scheme was found|support"):
        built(checkpoint(name), setting=None)


@pytest.mark.parametrize(
    ("kind", "format"),
    # In compressed-tensors, SGLang cannot leave Mixtral's experts unquantised.
    [(kind, "fp8") for kind in MODELS] + [(kind, "nvfp4") for kind in MODELS if kind != "mixtral"],
)
def test_each_model_that_it_takes(tmp_path, kind, format):
    sizes = tiny_models.DECODER | SIZES | {"pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 0}
    config = transformers.AutoConfig.for_model(kind, initializer_range=0.03, **sizes | MODELS[kind])
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "plain")
    flags = ["--format", format, *(["--skip", "*experts*"] if MOE.keys() & MODELS[kind] else [])]
    assert main(["quantize", str(tmp_path / "plain"), str(tmp_path / "out"), *flags]) == 0
    want, served = reference(tmp_path / "out"), serve(tmp_path / "out")
    assert len(served.taken()) == (LAYERS // 2 if MOE.keys() & MODELS[kind] else LAYERS)
    assert distance(served.logits(), expected_logits(want)) < (0.1 if format == "fp8" else 0.02)


def test_it_takes_only_the_models_that_are_tested():
    from octavo._engines.sglang import scope

    names = transformers.models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    assert {each.rpartition(".")[2] for each in scope.MODELS} == {names[kind] for kind in MODELS}


@pytest.mark.parametrize("name", ["fp8", "int8", "fp8-channel-weight-only", "int8-weight-only"])
def test_it_quantises_inputs_only_if_the_checkpoint_does(checkpoint, name):
    folder = checkpoint(name)
    assert quantises_inputs(serve(folder).model, folder) == (name in QUANTISED_INPUTS)


def test_mxfp8(checkpoint, tmp_path):
    def in_groups_of_32(tensors):
        for key in [key for key in tensors if key.endswith("weight_scale_inv")]:
            rows, cols = tensors[key.removesuffix("_scale_inv")].shape
            exponents = torch.randint(112, 116, (rows, cols // 32), dtype=torch.uint8)
            tensors[key.removesuffix("_inv")] = exponents
            del tensors[key]

    def say_so(config):
        config.update(quant_method="mxfp8", weight_block_size=[1, 32])

    folder = edited(checkpoint("fp8"), tmp_path / "mx", config=say_so, tensors=in_groups_of_32)
    original = transformers.AutoModelForCausalLM.from_pretrained(checkpoint("fp8").parent / "plain")
    want, served = tiny_models.twin(tiny_models.load(folder), original), serve(folder)
    assert len(served.taken()) == LAYERS
    for path, layer in served.linear_layers().items():
        assert_holds(layer, path, want)


def test_act_order_in_compressed_tensors(checkpoint, tmp_path):
    folder = checkpoint("gptq-symmetric-act-order")
    tiny_models.load(folder).save_pretrained(tmp_path)
    want, served = reference(folder), serve(tmp_path)
    assert len(served.taken()) == LAYERS
    assert served.update(tmp_path, weight_name_filter=lambda key: "k_proj" in key)[0]
    for path, layer in served.linear_layers().items():
        assert layer.quant_method.held[0].layout.g_idx == "weight_g_idx"
        assert_holds(layer, path, want)


def test_sglangs_llama_by_itself_drops_the_scales_of_blocks(checkpoint):
    """When this fails, the plug-in no longer needs their second name."""
    model = built(checkpoint("fp8"), setting=None)
    model.load_weights(load_file(checkpoint("fp8") / "model.safetensors").items())
    assert (model.get_submodule(DOWN).weight_scale_inv == torch.finfo(torch.float32).min).all()


def test_scales_that_were_never_loaded_are_refused(checkpoint, tmp_path):
    def lose(tensors):
        del tensors["model.layers.0.self_attn.k_proj.weight_scale_inv"]

    with pytest.raises(ValueError, match="weight_scale_inv: expected scales, but SGLang did not"):
        serve(edited(checkpoint("fp8"), tmp_path / "lost", tensors=lose))


def test_a_result_goes_where_the_model_asks(checkpoint):
    layer = serve(checkpoint("int4")).model.get_submodule(DOWN)
    x = torch.randn(3, layer.input_size, dtype=torch.bfloat16)
    place = x.new_zeros(3, layer.output_size)
    layer(x, output_tensor=place)
    assert torch.equal(place, multiply(layer, x))


@pytest.mark.parametrize("name", ["fp8", "int8-weight-only", "int4", "gptq-symmetric-act-order"])
@torch.no_grad()
def test_one_traced_graph_serves_every_number_of_rows(checkpoint, name):
    assert_traces_once(serve(checkpoint(name)).model.get_submodule(DOWN))


@pytest.mark.parametrize("name", ["fp8", "fp8-channel", "int8", *REPACKED])
def test_no_weight_is_held_twice(checkpoint, name):
    layer = serve(checkpoint(name)).model.get_submodule(DOWN)
    own = tiny_models.load(checkpoint(name)).get_submodule(DOWN)
    held = bytes_of(tensors_of(layer))
    scale_for_each_channel = 4 * layer.output_size
    assert held <= sum(each.nbytes for each in own.buffers()) + scale_for_each_channel


@pytest.mark.parametrize("is_asked", [False, True])
def test_batch_invariance_reaches_the_kernels(checkpoint, is_asked, monkeypatch):
    model = built(
        checkpoint("int4"), enable_deterministic_inference=is_asked, attention_backend="triton"
    )
    layer, calls = model.get_submodule(DOWN), []
    layer.quant_method.process_weights_after_loading(layer)
    method = "octavo._engines.sglang.method"
    monkeypatch.setattr(f"{method}.linear", lambda *_, **options: calls.append(options))
    multiply(layer, None)
    assert [each["batch_invariant"] for each in calls] == [is_asked]


def test_a_whole_engine_on_two_ranks(checkpoint, tmp_path):
    assert_generates([checkpoint("int4", seed) for seed in (0, 1)], tmp_path, LAYERS)


def test_it_passes_over_what_a_config_has_for_transformers(checkpoint, tmp_path):
    folder = edited(checkpoint("int4"), tmp_path / "copy", config=add_what_transformers_needs)
    with torch.no_grad():
        assert torch.equal(serve(folder).logits(), serve(checkpoint("int4")).logits())
