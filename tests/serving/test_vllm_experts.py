"""The plug-in's MoE layers, inside vLLM's own workers, models and loaders."""

import pytest
import torch

pytest.importorskip("vllm", reason="`make test-serving` installs vLLM")

import tiny_models
from served import (
    EXPERT_RECIPES,
    EXPERTS,
    MOE_LAYERS,
    ONLY_EXPERTS,
    OWN,
    TOKENS,
    addresses,
    assert_mixes,
    bytes_of,
    distance,
    edited,
    reference,
    routed_tokens,
)
from vllm_workers import built, config_of, run_rank, serve

# vLLM has no method for experts in weight-only FP8, nor for act-order.
REFUSED = {"fp8-weight-only", "fp8-channel-weight-only", "gptq-symmetric-act-order"}
SERVED = [name for name in (*OWN, *EXPERT_RECIPES, "gpt-oss") if name not in REFUSED]
FP8_INPUTS = {"fp8", "fp8-64", "fp8-channel", "ct-mxfp8", "modelopt-fp8"}


def assert_agrees(name, folder, taken, logits):
    want = reference(folder)(TOKENS[None]).logits[0].detach()
    assert len(taken) == (2 if name in ONLY_EXPERTS else MOE_LAYERS), name
    if name != "modelopt-nvfp4":  # vLLM alters the scales of its fused linear layers.
        limit = 0.1 if name in {*FP8_INPUTS, "int8", "ct-int8"} else 0.02
        assert distance(logits, want) < limit, name


@pytest.mark.parametrize("name", SERVED)
def test_it_serves_the_checkpoints_values(moe_checkpoint, name):
    served = serve(folder := moe_checkpoint(name))
    assert_mixes(served.mix, reference(folder), name in FP8_INPUTS)
    assert_agrees(name, folder, served.taken(), served.logits())


@pytest.mark.parametrize("name", sorted(REFUSED))
def test_what_vllm_itself_refuses(moe_checkpoint, name):
    with pytest.raises(
        (AttributeError, ValueError), match=r"For Fused MoE layers, only|num_bits|desc_act"
    ):
        built(config_of(moe_checkpoint(name)))


def with_inputs(**inputs):
    def change(config):
        for group in config["config_groups"].values():
            group["input_activations"] = {"type": "float", "dynamic": True} | inputs

    return change


def replaced(**content):
    return lambda config: (config.clear(), config.update(content))


MX = {"strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}
IGNORED = ["lm_head", "*mlp.gate"]


@pytest.mark.parametrize(
    ("name", "change", "method"),
    [
        ("mxfp4", with_inputs(num_bits=4, **MX), "CompressedTensorsW4A4Mxfp4MoEMethod"),
        ("mxfp4", with_inputs(num_bits=8, **MX), "CompressedTensorsW4A8Mxfp4MoEMethod"),
        ("ct-mxfp8", replaced(quant_method="modelopt", quant_algo="MXFP8", ignore=IGNORED),
         "ModelOptMxFp8FusedMoE"),
        ("modelopt-fp8", replaced(quant_method="fp8", activation_scheme="dynamic",
                                  ignored_layers=[f"model.layers.{i}.mlp.gate" for i in (0, 1)]),
         "Fp8MoEMethod"),
    ],
)  # fmt: skip
def test_other_methods_for_the_same_tensors(moe_checkpoint, tmp_path, name, change, method):
    served = serve(edited(moe_checkpoint(name), tmp_path / "copy", config=change))
    assert type(served.experts().quant_method).__name__ == method
    assert_mixes(served.mix, reference(moe_checkpoint(name)), name in FP8_INPUTS)


@pytest.mark.parametrize("mode", ["direct", "layerwise"])
@pytest.mark.parametrize(
    "name",
    ["fp8", "int8", "int4", "mxfp4", "nvfp4", "awq", "gptq-8-bit", "gptq-symmetric", "gpt-oss"],
)
def test_an_update_lands_at_the_addresses_that_graphs_captured(
    moe_checkpoint, name, mode, monkeypatch
):
    monkeypatch.setenv("VLLM_RELOAD_MODE", mode)
    served = serve(moe_checkpoint(name), load_format="dummy")
    assert hasattr(served.model, "_ckpt_param_names") == (mode == "direct")
    before = addresses(served.model)
    for seed in (0, 1):
        served.update(moe_checkpoint(name, seed))
        assert addresses(served.model) == before
        assert torch.equal(served.logits(), serve(moe_checkpoint(name, seed)).logits())


def test_an_update_in_another_kernels_layout_is_refused(moe_checkpoint):
    from vllm.model_executor.model_loader.reload.inplace import reload_weights

    served = serve(moe_checkpoint("gpt-oss"))  # Only its experts are quantised.
    with pytest.raises(ValueError, match="is_checkpoint_format: expected True"):
        reload_weights(served.config, served.model, served.model.named_parameters(), None, False)


@pytest.mark.parametrize("name", ["fp8", "int4", "mxfp4", "nvfp4"])
def test_no_weight_is_held_twice(moe_checkpoint, name):
    layer = serve(moe_checkpoint(name)).experts()
    own = tiny_models.load(moe_checkpoint(name)).get_submodule(EXPERTS)
    assert bytes_of(layer.parameters()) <= 1.01 * sum(each.nbytes for each in own.buffers())


def test_spawned_workers_share_each_expert_or_the_experts_or_the_tokens(moe_checkpoint, tmp_path):
    """Halves of these experts cut the blocks of `fp8`, and the groups of `ONLY_EXPERTS`."""
    halves, spread = {"tensor_parallel_size": 2}, {"enable_expert_parallel": True}
    runs = [(name, halves) for name in ("fp8", "int4", "nvfp4", *ONLY_EXPERTS)]
    runs += [(name, halves | spread) for name in ("fp8", "gptq-symmetric", "gpt-oss")]
    runs += [("int4", {"data_parallel_size": 2} | options) for options in ({}, spread)]
    runs += [("int4", {"prefill_context_parallel_size": 2} | spread)]
    configs = [config_of(moe_checkpoint(name), **options) for name, options in runs]
    torch.multiprocessing.spawn(run_rank, (configs, tmp_path), nprocs=2)
    for rank in range(2):
        for (name, _), result in zip(runs, torch.load(tmp_path / f"{rank}.pt"), strict=True):
            assert_agrees(name, moe_checkpoint(name), *result)


def test_padding_rows_may_hold_anything(moe_checkpoint):
    served = serve(moe_checkpoint("fp8"))
    x, ids, weights = routed_tokens(served.experts().hidden_size)
    want = served.mix(x, ids, weights)
    x[9:], ids[9:], weights[9:] = torch.nan, -1, torch.nan
    assert torch.equal(served.mix(x, ids, weights)[:9], want[:9])


def test_batch_invariance_reaches_the_kernels(moe_checkpoint, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    served, calls = serve(moe_checkpoint("fp8")), []
    monkeypatch.setattr("octavo._engines.vllm.experts.moe", lambda *_, **x: calls.append(x))
    served.mix(*routed_tokens(served.experts().hidden_size))
    assert [each["batch_invariant"] for each in calls] == [True]


def test_the_log_names_the_experts(moe_checkpoint, log):
    serve(moe_checkpoint("int4"))
    (line,) = log
    assert line.startswith("Octavo runs 6 quantised layers (")
    assert "model.layers.*.mlp.experts" in line
    assert "vLLM runs" not in line
