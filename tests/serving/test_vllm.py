"""The plug-in, inside vLLM's own workers, models and loaders."""

import pickle
import subprocess
import sys

import pytest
import torch

pytest.importorskip("vllm", reason="`make test-serving` installs vLLM")

import octavo
import tiny_models
from octavo._engines.vllm import VLLM, register
from served import (
    DOWN,
    LAYERS,
    OWN,
    PARTS,
    QUANTISED_INPUTS,
    RECIPES,
    TOKENS,
    add_what_transformers_needs,
    addresses,
    assert_holds,
    assert_traces_once,
    bytes_of,
    distance,
    edited,
    multiply,
    quantises_inputs,
    reference,
)
from vllm_workers import Served, built, config_of, run_rank, serve, start_worker

FOREIGN = [name for name in RECIPES if "act-order" not in name]
# vLLM asks for FP8 inputs with these two as well, whatever their configs say.
QUANTISED_IN_VLLM = QUANTISED_INPUTS | {"modelopt-blocks", "ct-mxfp4-and-mxfp8"}
# vLLM gives the parts of these checkpoints' fused layers one scale, before any kernel sees them.
ALTERED_BY_FUSING = {"modelopt-fp8", "modelopt-nvfp4"}


@pytest.mark.parametrize("name", [*OWN, *FOREIGN])
@torch.no_grad()
def test_it_serves_the_checkpoints_values(checkpoint, name):
    served, want = serve(checkpoint(name)), reference(checkpoint(name))
    assert len(served.taken()) == LAYERS
    for path, layer in served.linear_layers().items():
        if not (path.endswith(tuple(PARTS)) and name in ALTERED_BY_FUSING):
            assert_holds(layer, path, want)
    if name != "modelopt-nvfp4":
        limit = 0.1 if name in QUANTISED_IN_VLLM else 0.02
        assert distance(served.logits(), want(TOKENS[None]).logits[0]) < limit


@pytest.mark.parametrize("name", ["fp8", "int8", "fp8-channel-weight-only", "int8-weight-only"])
def test_it_quantises_inputs_only_if_the_checkpoint_does(checkpoint, name):
    folder = checkpoint(name)
    assert quantises_inputs(serve(folder).model, folder) == (name in QUANTISED_IN_VLLM)


def test_it_passes_over_what_a_config_has_for_transformers(checkpoint, tmp_path):
    folder = edited(checkpoint("int4"), tmp_path / "copy", config=add_what_transformers_needs)
    with torch.no_grad():
        assert torch.equal(serve(folder).logits(), serve(checkpoint("int4")).logits())


def test_int8_with_a_scale_for_each_fused_part(checkpoint, tmp_path):
    def per_tensor(config):
        for group in config["config_groups"].values():
            group["weights"]["strategy"] = "tensor"

    def one_scale(tensors):
        for key in [key for key in tensors if key.endswith("weight_scale")]:
            tensors[key] = torch.tensor([2.0 if "gate_proj" in key else 0.5])

    folder = edited(
        checkpoint("int8"), tmp_path / "per-tensor", config=per_tensor, tensors=one_scale
    )
    layer = serve(folder).model.get_submodule("model.layers.0.mlp.gate_up_proj")
    weight = multiply(layer, torch.eye(layer.input_size, dtype=torch.bfloat16)).T
    gate, up = layer.weight.float().chunk(2)
    assert torch.equal(weight.float(), torch.cat([2 * gate, up / 2]))


def test_int4_by_fp8_inputs(checkpoint, tmp_path, monkeypatch):
    module = "vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors"
    hopper = staticmethod(lambda *_, **__: True)
    monkeypatch.setattr(f"{module}.CompressedTensorsConfig._check_scheme_supported", hopper)
    inputs = {"type": "float", "num_bits": 8, "strategy": "token", "dynamic": True}

    def quantise_inputs(config):
        config["config_groups"]["proj"]["input_activations"] = inputs

    folder = edited(checkpoint("ct-int4"), tmp_path / "w4a8", config=quantise_inputs)
    assert 0.02 < distance(serve(folder).logits(), serve(checkpoint("ct-int4")).logits()) < 0.1


@pytest.mark.parametrize("name", ["fp8", "fp8-channel", "int8", "int4", "nvfp4"])
@torch.no_grad()
def test_one_traced_graph_serves_every_number_of_rows(checkpoint, name):
    assert_traces_once(serve(checkpoint(name)).model.get_submodule(DOWN))


@pytest.mark.parametrize("mode", ["direct", "layerwise"])
@pytest.mark.parametrize("name", [*OWN, "awq", "gptq-symmetric-channel", "modelopt-nvfp4"])
def test_an_update_lands_at_the_addresses_that_graphs_captured(checkpoint, name, mode, monkeypatch):
    monkeypatch.setenv("VLLM_RELOAD_MODE", mode)
    served = serve(checkpoint(name), load_format="dummy")
    assert len(served.taken()) == LAYERS
    assert hasattr(served.model, "_ckpt_param_names") == (mode == "direct")
    before = addresses(served.model)
    for seed in (0, 1):
        served.update(checkpoint(name, seed))
        assert addresses(served.model) == before
        assert torch.equal(served.logits(), serve(checkpoint(name, seed)).logits())


def test_an_update_in_another_kernels_layout_is_refused(checkpoint):
    from vllm.model_executor.model_loader.reload.inplace import reload_weights

    served, other = serve(checkpoint("fp8-channel")), serve(checkpoint("fp8-channel", 1))
    before = served.logits()
    with pytest.raises(ValueError, match="is_checkpoint_format: expected True"):
        reload_weights(served.config, served.model, other.model.named_parameters(), None, False)
    assert torch.equal(served.logits(), before)


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
@pytest.mark.parametrize("name", ["mxfp4", "nvfp4"])
def test_a_real_draft_beside_a_dummy_model_keeps_its_scales(checkpoint, name, kind):
    from vllm.config import LoadConfig, set_current_vllm_config
    from vllm.model_executor.model_loader import get_model

    folder = checkpoint(name, kind=kind)
    start_worker(config := config_of(folder, load_format="dummy"))
    with set_current_vllm_config(config):
        draft = Served(config, get_model(vllm_config=config, load_config=LoadConfig()))
    assert torch.equal(draft.logits(), serve(folder).logits())


def test_a_fused_layer_that_is_quantised_only_in_part_is_refused(checkpoint, tmp_path):
    def unquantise(tensors):
        name = "model.layers.0.self_attn.v_proj.weight"
        tensors[name] = tensors[name].bfloat16() * tensors.pop(f"{name}_scale_inv").mean()

    with pytest.raises(ValueError, match="qkv_proj: the checkpoint has scales for only some"):
        serve(edited(checkpoint("fp8"), tmp_path / "partial", tensors=unquantise))


def test_blocks_that_vllm_requantises_per_channel(checkpoint):
    targets = {"targets": {"re:.*down_proj": "fp8_per_channel"}}
    served = serve(checkpoint("modelopt-blocks"), quantization_config=targets)
    assert len(served.taken()) == LAYERS
    assert 0 < distance(served.logits(), serve(checkpoint("modelopt-blocks")).logits()) < 0.1


@pytest.mark.parametrize("name", ["fp8", "int8", "mxfp4", "nvfp4"])
@pytest.mark.parametrize("has_fp8_prefill", [False, True])
def test_latent_attention_gives_it_16_bit_inputs(checkpoint, name, has_fp8_prefill):
    from vllm.model_executor.layers.attention import mla_attention

    layer = serve(checkpoint(name)).model.get_submodule(DOWN)
    assert mla_attention._get_kv_b_proj_input_dtype(layer, has_fp8_prefill) == torch.bfloat16


@pytest.mark.parametrize("name", ["fp8", "fp8-channel", "int8", "mxfp4", "nvfp4", "int4"])
def test_no_weight_is_held_twice(checkpoint, name):
    layer = serve(checkpoint(name)).model.get_submodule(DOWN)
    own = tiny_models.load(checkpoint(name)).get_submodule(DOWN)
    assert bytes_of(layer.parameters()) <= 1.01 * sum(each.nbytes for each in own.buffers())


def test_spawned_workers_each_take_their_shards(checkpoint, tmp_path):
    names = ["fp8", "fp8-channel", "int8-weight-only", "int4", "nvfp4", "awq", "mxfp4"]
    configs = [config_of(checkpoint(name), tensor_parallel_size=2) for name in names]
    torch.multiprocessing.spawn(run_rank, (configs, tmp_path), nprocs=2)
    for rank in range(2):
        for name, (taken, logits) in zip(names, torch.load(tmp_path / f"{rank}.pt"), strict=True):
            want = reference(checkpoint(name))(TOKENS[None]).logits[0].detach()
            assert len(taken) == LAYERS, name
            assert distance(logits, want) < (0.1 if name in QUANTISED_IN_VLLM else 0.02), name


@pytest.mark.parametrize("name", ["fp8", "fp8-channel", "int4", "nvfp4"])
def test_batch_invariance_reaches_the_kernels(checkpoint, name, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    layer, calls = serve(checkpoint(name)).model.get_submodule(DOWN), []
    monkeypatch.setattr(
        "octavo._engines.vllm.kernel.linear", lambda *_, **options: calls.append(options)
    )
    multiply(layer, torch.ones(1, layer.input_size, dtype=torch.bfloat16))
    assert [each["batch_invariant"] for each in calls] == [True]


def test_the_log_names_the_layers_once(checkpoint, log):
    serve(checkpoint("int4"))
    (line,) = log
    assert line.startswith("Octavo runs 8 quantised layers (model.layers.*.self_attn.qkv_proj, ")
    assert "vLLM runs" not in line


@pytest.mark.parametrize(
    ("options", "variable", "reason"),
    [
        ({"linear_backend": "torch"}, None, "the linear back end for fp8_w8a8 is set to torch"),
        ({"load_format": "sharded_state"}, None, "the load format sharded_state may hold"),
        ({"cpu_offload_gb": 1}, None, "cannot be offloaded"),
        ({}, ("VLLM_STRICT_QUANT_SCHEME", "1"), "VLLM_STRICT_QUANT_SCHEME is set"),
        ({}, ("VLLM_DISABLED_KERNELS", "OctavoFp8"), "VLLM_DISABLED_KERNELS names OctavoFp8"),
    ],
)
def test_what_it_declines_goes_to_vllm(checkpoint, log, monkeypatch, options, variable, reason):
    if variable:
        monkeypatch.setenv(*variable)
    built(config_of(checkpoint("fp8-channel"), **options))
    (line,) = log
    assert line.startswith("Octavo runs 0 quantised layers. vLLM runs 8 quantised layers (")
    assert reason in line


def test_it_declines_a_model_that_has_kernels_of_its_own(checkpoint, log, monkeypatch):
    llama = "vllm.model_executor.models.llama.LlamaForCausalLM"
    config = config_of(checkpoint("fp8-channel"))
    monkeypatch.setattr(f"{llama}.__module__", "vllm.models.llama")
    built(config)
    assert "vLLM runs 8 quantised layers" in log[0]
    assert "LlamaForCausalLM has kernels of its own" in log[0]


@pytest.mark.parametrize(
    ("kind", "zeros", "group", "cols", "reason"),
    [
        ("uint3b4", False, 128, 512, "no uint3b4 weights"),
        ("uint8", True, 128, 512, "no uint8 weights"),
        ("int4", False, 128, 512, "no int4 weights"),
        ("uint4b8", False, 8, 512, "groups of 8"),
        ("uint4b8", False, 128, 192, "192 columns cuts a group of 128"),
    ],
)
def test_it_declines_integers_that_it_would_misread(kind, zeros, group, cols, reason):
    from vllm.model_executor.kernels.linear import MPLinearLayerConfig
    from vllm.scalar_type import scalar_types

    from octavo._engines.vllm.kernels import OctavoPackedIntegers

    shapes = (2 * cols, 64), (cols, 64)
    config = MPLinearLayerConfig(*shapes, getattr(scalar_types, kind), torch.half, group, zeros)
    can, why_not = OctavoPackedIntegers.can_implement(config)
    assert not can
    assert reason in why_not


@pytest.mark.parametrize("setting", [None, False])
def test_an_engine_that_does_not_ask_is_left_alone(checkpoint, log, setting):
    serve(checkpoint("fp8-channel"))  # The hooks are now in this process.
    log.clear()
    config = config_of(checkpoint("fp8-channel"), setting)
    key = config.compile_factors()
    layer = built(config).get_submodule(DOWN)
    assert type(layer.scheme.fp8_linear).__module__.startswith("vllm.")
    assert (log, config.compile_factors()) == ([], key)


def test_the_compile_cache_tells_apart_engines_whose_graphs_differ(checkpoint, monkeypatch):
    engines = [(None, "1", "auto"), (True, "1", "auto"), (True, "2", "auto")]
    keys = set()
    for setting, version, loader in [*engines, (True, "1", "sharded_state")]:
        monkeypatch.setattr(octavo, "__version__", version)
        start_worker(config := config_of(checkpoint("fp8"), setting, load_format=loader))
        keys.add(str(config.compile_factors()))
    assert len(keys) == 4


def test_loading_it_twice_hooks_once(checkpoint, log):
    from vllm.v1.worker.worker_base import WorkerBase

    config = config_of(checkpoint("int4"))
    hooked = WorkerBase.__init__
    register()
    assert WorkerBase.__init__ is hooked
    start_worker(config)
    Served.by(pickle.loads(pickle.dumps(config)))
    assert len(log) == 1


def test_a_setting_that_is_not_a_truth_value_is_refused(checkpoint):
    with pytest.raises(ValueError, match=r"\"octavo\"\]: expected true or false, got 'false'"):
        serve(checkpoint("int4"), setting="false")


def test_a_vllm_that_lacks_a_hook_is_refused(checkpoint, monkeypatch):
    monkeypatch.delitem(sys.modules, "octavo._engines.vllm.hooks", raising=False)
    monkeypatch.setattr(VLLM, "_hooks", None)
    monkeypatch.delattr("vllm.model_executor.kernels.linear.init_nvfp4_linear_kernel")
    with pytest.raises(RuntimeError, match=r"cannot be turned on .* 'init_nvfp4_linear_kernel'"):
        serve(checkpoint("int4"))
    start_worker(config_of(checkpoint("int4"), setting=None))


def test_importing_octavo_does_not_import_vllm():
    program = "import sys, octavo, octavo._engines.vllm; sys.exit('vllm' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0
