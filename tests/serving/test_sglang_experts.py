"""The plug-in's MoE layers, inside SGLang's own model runner, models and loaders."""

import pytest
import torch
from safetensors.torch import load_file

pytest.importorskip("sglang", reason="`make test-serving` installs SGLang")

import tiny_models
from served import (
    EXPERT_RECIPES,
    EXPERTS,
    MOE_LAYERS,
    ONLY_EXPERTS,
    OWN,
    SIZES,
    assert_mixes,
    bytes_of,
    distance,
    edited,
    reference,
    routed_tokens,
)
from sglang_workers import assert_generates, built, expected_logits, serve, tensors_of

REFUSED = {
    "fp8-weight-only",
    "fp8-channel-weight-only",
    "int8",
    "ct-int8",
    "ct-mxfp8",
}  # By SGLang.
DECLINED = {
    "ct-int4-zeros": "zeros from SGLang only in AWQ",
    "gptq-symmetric-act-order": "act-order",
}
SERVED = [name for name in (*OWN, *EXPERT_RECIPES) if name not in {*REFUSED, *DECLINED}]
FP8_INPUTS = {"fp8", "fp8-64", "fp8-channel", "modelopt-fp8"}


@pytest.mark.parametrize("name", SERVED)
def test_it_serves_the_checkpoints_values(moe_checkpoint, name):
    want, served = reference(moe_checkpoint(name)), serve(moe_checkpoint(name))
    assert len(served.taken()) == (2 if name in ONLY_EXPERTS else MOE_LAYERS)
    assert_mixes(served.mix, want, name in FP8_INPUTS)
    assert distance(served.logits(), expected_logits(want)) < (0.1 if name in FP8_INPUTS else 0.02)


@pytest.mark.parametrize("format", ["fp8", "int4"])
def test_mixtral(tmp_path, format):
    torch.manual_seed(0)
    _, folder = tiny_models.quantized("mixtral", tmp_path, "--format", format, **SIZES)
    want, served = reference(folder), serve(folder)
    assert len(served.taken()) == MOE_LAYERS
    assert distance(served.logits(), expected_logits(want)) < (0.1 if format == "fp8" else 0.02)


@pytest.mark.parametrize("name", sorted(REFUSED))
def test_what_sglang_itself_refuses(moe_checkpoint, name):
    errors = AttributeError, NotImplementedError, ValueError
    with pytest.raises(errors, match=r"scheme was found|num_bits|only pack-quantized|only for NPU"):
        built(moe_checkpoint(name), setting=None)


def test_sglang_by_itself_drops_the_codes_of_mxfp4_experts(moe_checkpoint):
    """When this fails, the plug-in no longer needs to ask for another method."""
    model = built(moe_checkpoint("mxfp4"), setting=None)
    model.load_weights(load_file(moe_checkpoint("mxfp4") / "model.safetensors").items())
    assert not model.get_submodule(EXPERTS).w13_weight.any()


def test_blocks_that_a_shard_cuts(moe_checkpoint, monkeypatch):
    """SGLang makes them smaller only on a GPU, and on several ranks."""
    chooser = "sglang.srt.layers.quantization.fp8.Fp8MoEMethod._tp_weight_block_sizes"
    monkeypatch.setattr(chooser, lambda *_, **__: ([64, 128], [128, 64]))
    served = serve(moe_checkpoint("fp8"))
    held = served.model.get_submodule(EXPERTS).quant_method.held
    assert [each.weight.block for each in held] == [(64, 128), (128, 64)]
    assert_mixes(served.mix, reference(moe_checkpoint("fp8")), quantises_inputs=True)


@pytest.mark.parametrize("in_place", [False, True])
def test_it_overwrites_the_tokens_only_if_the_model_allows(moe_checkpoint, in_place):
    served = serve(moe_checkpoint("int4"))
    served.model.get_submodule(EXPERTS).moe_runner_config.inplace = in_place
    x, ids, weights = routed_tokens(SIZES["hidden_size"])
    before, result = x.clone(), served.mix(x, ids, weights)
    assert torch.equal(x, result if in_place else before)
    assert not torch.equal(result, before)


UPDATED = ["fp8", "int8-weight-only", "int4", "mxfp4", "nvfp4", "awq", "gptq-symmetric"]


@pytest.mark.parametrize("name", UPDATED)
def test_updates_land_at_the_addresses_that_graphs_captured(moe_checkpoint, name):
    want = serve(folder := moe_checkpoint(name)).logits()
    served = serve(folder, load_format="dummy")
    before = served.addresses()
    for is_sent in (None, lambda key: "experts.1.up_proj" in key):
        assert served.update(folder, weight_name_filter=is_sent)[0]
        assert served.addresses() == before
        assert torch.equal(served.logits(), want)


def test_an_update_that_fails_in_the_second_stack_is_rolled_back(moe_checkpoint, tmp_path):
    def spoil(tensors):
        tensors[f"{EXPERTS}.2.down_proj.weight_scale"].fill_(0xFF)

    served = serve(moe_checkpoint("mxfp4"))
    before = served.logits()
    assert not served.update(edited(moe_checkpoint("mxfp4", 1), tmp_path / "a", tensors=spoil))[0]
    assert torch.equal(served.logits(), before)


@pytest.mark.parametrize("name", ["fp8", "mxfp4", "nvfp4"])
def test_no_weight_is_held_twice(moe_checkpoint, name):
    layer = serve(moe_checkpoint(name)).model.get_submodule(EXPERTS)
    own = tiny_models.load(moe_checkpoint(name)).get_submodule(EXPERTS)
    assert bytes_of(tensors_of(layer)) <= 1.01 * sum(each.nbytes for each in own.buffers())


@pytest.mark.parametrize("ep_size", [1, 2])
def test_a_whole_engine_on_two_ranks(moe_checkpoint, tmp_path, ep_size):
    folders = [moe_checkpoint("int4", seed) for seed in (0, 1)]
    assert_generates(folders, tmp_path, MOE_LAYERS, ep_size)


def assert_declined(log, reason):
    (line,) = log
    assert "SGLang runs 2 quantised layers (model.layers.*.mlp.experts), as " in line
    assert reason in line


@pytest.mark.parametrize("name", DECLINED)
def test_weights_that_it_declines(moe_checkpoint, log, name):
    built(moe_checkpoint(name))
    assert_declined(log, DECLINED[name])


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"moe_runner_backend": "triton"}, "--moe-runner-backend is set to triton"),
        ({"overrides": {"enable_lora": True}}, "LoRA"),
        ({"overrides": {"enable_eplb": True}}, "cannot be moved"),
    ],
)
def test_settings_that_it_declines(moe_checkpoint, log, options, reason):
    built(moe_checkpoint("fp8"), **options)
    assert_declined(log, reason)


@pytest.mark.parametrize(
    "option", [{"activation": "gelu"}, {"routed_scaling_factor": 2.5}, {"with_bias": True}], ids=str
)
def test_options_that_it_declines(moe_checkpoint, log, monkeypatch, option):
    from sglang.srt.layers.moe.fused_moe_triton import FusedMoE

    def maker(*_, **__):
        return lambda **options: FusedMoE(**options | option)

    monkeypatch.setattr("sglang.srt.models.qwen3_moe.get_moe_impl_class", maker)
    built(moe_checkpoint("fp8"))
    assert_declined(log, "only plain SwiGLU")
