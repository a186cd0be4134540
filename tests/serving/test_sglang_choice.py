"""How the plug-in for SGLang is turned on, which layers it takes, and what it says."""

import subprocess
import sys
from functools import partial

import pytest

pytest.importorskip("sglang", reason="`make test-serving` installs SGLang")

from octavo._engines.sglang import SGLANG, register
from served import (
    DOWN,
    edited,
)
from sglang_workers import built, serve


def test_the_log_names_the_layers_once(checkpoint, log):
    register()
    serve(checkpoint("int4"))
    (line,) = log
    assert line.startswith("Octavo runs 8 quantised layers (model.layers.*.self_attn.qkv_proj, ")
    assert "SGLang runs" not in line


def assert_declined(log, reason):
    (line,) = log
    assert line.startswith("Octavo runs 0 quantised layers. SGLang runs 8 quantised layers (")
    assert reason in line


@pytest.mark.parametrize(
    ("name", "options", "reason"),
    [
        ("fp8", {"fp8_gemm_runner_backend": "triton"}, "--fp8-gemm-backend is set to triton"),
        ("nvfp4", {"fp4_gemm_runner_backend": "marlin"}, "--fp4-gemm-backend is set to marlin"),
        ("fp8", {"load_format": "sharded_state"}, "the load format sharded_state may hold"),
        ("fp8", {"cpu_offload_gb": 1}, "cannot be offloaded"),
        ("fp8", {"weight_cache_mode": "client"}, "shares its weights"),
        ("fp8", {"enable_nvidia_megakernel": True}, "the megakernel"),
        ("fp8", {"cuda_graph_persistence": "load"}, "saved CUDA graphs"),
        ("fp8", {"rl_on_policy_target": "fsdp"}, "match a trainer's"),
    ],
)
def test_what_it_declines_goes_to_sglang(checkpoint, log, name, options, reason):
    built(checkpoint(name), overrides=options)
    assert_declined(log, reason)


def change_weights(config, **changes):
    for group in config["config_groups"].values():
        group["weights"].update(changes)


@pytest.mark.parametrize(
    ("name", "change", "reason"),
    [
        ("int4", partial(change_weights, group_size=8), "groups of 8"),
        ("int4", partial(change_weights, num_bits=8), "only 4-bit weights may have zeros"),
        ("gptq-symmetric-act-order", lambda config: config.update(bits=8), "may have act-order"),
        ("modelopt-nvfp4", lambda config: config.update(quant_algo="NVFP4_AWQ"), "no factors"),
    ],
)
def test_it_declines_weights_that_it_would_misread(checkpoint, tmp_path, log, name, change, reason):
    built(edited(checkpoint(name), tmp_path / "edited", config=change))
    assert_declined(log, reason)


def test_it_declines_weights_that_sglang_quantises(checkpoint, log):
    built(checkpoint("fp8").parent / "plain", quantization="fp8")
    assert_declined(log, "SGLang quantises these weights")


def test_it_declines_a_model_that_it_was_not_tested_in(checkpoint, log):
    built(checkpoint("fp8"), json_model_override_args='{"architectures": ["InternLM3ForCausalLM"]}')
    assert_declined(log, "InternLM3ForCausalLM is not among")


@pytest.mark.parametrize("setting", [None, False])
def test_an_engine_that_does_not_ask_is_left_alone(checkpoint, log, setting):
    built(checkpoint("fp8"))  # The hooks are now in this process.
    log.clear()
    layer = built(checkpoint("fp8"), setting=setting).get_submodule(DOWN)
    assert (type(layer.quant_method).__name__, log) == ("Fp8LinearMethod", [])


def test_a_setting_that_is_not_a_truth_value_is_refused(checkpoint):
    with pytest.raises(ValueError, match=r"\"octavo\"\]: expected true or false, got 'false'"):
        built(checkpoint("int4"), setting="false")


def test_an_sglang_that_lacks_a_hook_is_refused(checkpoint, monkeypatch):
    built(checkpoint("int4"))
    monkeypatch.delitem(sys.modules, "octavo._engines.sglang.hooks")
    monkeypatch.setattr(SGLANG, "_hooks", None)
    monkeypatch.delattr("sglang.srt.layers.linear.ColumnParallelLinear._initialize_partition")
    with pytest.raises(RuntimeError, match=r"cannot be turned on .* '_initialize_partition'"):
        built(checkpoint("int4"))


def test_importing_octavo_does_not_import_sglang():
    program = "import sys, octavo, octavo._engines.sglang; sys.exit('sglang' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0
