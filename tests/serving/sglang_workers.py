"""Runs SGLang's model runner, with its own models, loaders and attention.

That is on the CPU, where SGLang chooses each layer's scheme as it would on an H100, unless
`SERVING_DEVICE` is `cuda`. Its compiled kernels are not installed, so one that is called raises an
error.
"""

# ruff: noqa: E402

import json
import os
import subprocess
import sys
import types
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

DEVICE = os.environ.get("SERVING_DEVICE", "cpu")
if DEVICE == "cpu":
    os.environ |= {"SGLANG_USE_CPU_ENGINE": "1", "CUDA_VISIBLE_DEVICES": ""}
    os.environ["SGLANG_NCCL_SO_PATH"] = os.devnull  # If it finds PyTorch's NCCL, it uses it.
else:
    os.environ["SGLANG_FORCE_FUSED_OP_BACKEND"] = "torch"  # For norms, gates and routers.
    os.environ["SGLANG_SKIP_SGL_KERNEL_VERSION_CHECK"] = "1"
    os.environ["SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND"] = "python"  # Rust's needs one PyTorch.


class AbsentKernels(types.ModuleType):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return mock.Mock(side_effect=NotImplementedError(f"sgl_kernel.{name} is not installed"))


for part in ("", ".kvcacheio", ".quantization", ".utils"):
    sys.modules[f"sgl_kernel{part}"] = AbsentKernels(f"sgl_kernel{part}")
sys.modules["sgl_kernel"].weak_ref_tensor = lambda x: x  # A strong one only costs memory.
sys.modules["sgl_kernel.utils"].is_arch_support_pdl = lambda: False

import torch
from sglang.benchmark import model_batch
from sglang.srt.distributed import bootstrap
from sglang.srt.layers.attention import fused_set_kv_buffer
from sglang.srt.layers.dual_gemm import DualGemm
from sglang.srt.layers.linear import LinearBase
from sglang.srt.layers.moe.topk import StandardTopKOutput
from sglang.srt.layers.quantization import marlin_utils, modelopt_quant
from sglang.srt.layers.quantization.awq import awq
from sglang.srt.layers.quantization.compressed_tensors import compressed_tensors
from sglang.srt.model_executor import model_runner
from sglang.srt.model_executor.model_runner_components.load_model_utils import (
    build_model_selection_load_config,
)
from sglang.srt.model_loader import loader
from sglang.srt.plugins import load_plugins
from sglang.srt.runtime_context import get_context, reset_context
from sglang.srt.server_args import PortArgs, ServerArgs

from served import EXPERTS, OWN, RECIPES, TOKENS, generation_error

REFUSED = {"ct-mxfp4-and-mxfp8", "fp8-weight-only", "modelopt-blocks"}  # By SGLang itself.
FOREIGN = [name for name in RECIPES if name not in REFUSED]
SERVED = [name for name in (*OWN, *RECIPES) if name not in REFUSED]
RANKS = 2 if DEVICE == "cpu" else 1  # Of a whole engine.
REPACKED = ["int8-weight-only", "int4", "mxfp4", "nvfp4"]


def choose_as_on_an_h100():
    compressed_tensors._is_cpu, awq._is_cuda, marlin_utils._is_cuda = False, True, True
    compressed_tensors.CompressedTensorsConfig._check_scheme_supported = (
        lambda _, capability, error=True: capability <= 90
    )
    marlin_utils.get_device_capability = lambda: (9, 0)
    nvfp4_experts = modelopt_quant.ModelOptNvFp4FusedMoEMethod
    nvfp4_experts.__init__ = mock.patch.multiple(
        modelopt_quant, is_cuda=lambda: True, _worker_device_capability=lambda: (9, 0)
    )(nvfp4_experts.__init__)
    # On a CPU alone, SGLang pads a model's sizes and wants a NUMA node for each rank.
    model_runner.adjust_config_with_unaligned_cpu_tp = lambda config, *_: config
    bootstrap._bind_threads_if_cpu = lambda **_: None


if DEVICE == "cpu":
    choose_as_on_an_h100()
    ON_DEVICE = {"attention_backend": "torch_native"}
else:
    DualGemm._select_mode = lambda *_: None  # It imports CuTe to learn that this is no Blackwell.
    fused_set_kv_buffer.enable_fused_set_kv_buffer = lambda _: False  # PyTorch's rotary cannot.
    ON_DEVICE = {"attention_backend": "triton", "sampling_backend": "pytorch"}
    ON_DEVICE |= {"cuda_graph_max_bs_decode": 2, "cuda_graph_max_bs_prefill": 32}
    ON_DEVICE |= {"mem_fraction_static": 0.99}  # The cache is capped, and others may share the GPU.


def options_of(folder, setting=True, **options):
    return {
        "model_path": str(folder),
        "model_loader_extra_config": json.dumps({} if setting is None else {"octavo": setting}),
        "device": DEVICE,
        "dtype": "bfloat16",
        **ON_DEVICE,
        "grammar_backend": "none",
        "skip_tokenizer_init": True,
        "disable_hybrid_swa_memory": True,
        "context_length": 64,
        "max_total_tokens": 256,
    } | options


@dataclass
class Served:
    runner: model_runner.ModelRunner

    @property
    def model(self):
        return self.runner.model

    def logits(self):
        """Of the last token from a prefill, and of one more from a step of decoding."""
        self.runner.req_to_token_pool.clear()
        self.runner.token_to_kv_pool_allocator.clear()
        prompts = [TOKENS[:-1].tolist()]
        requests = model_batch.prepare_synthetic_inputs_for_latency_test(1, 0, prompts)
        _, prefilled, batch = model_batch.extend(requests, self.runner)
        prefilled = prefilled.clone()  # With CUDA graphs, the next step has the same buffer.
        _, decoded = model_batch.decode(TOKENS[-1:].to(DEVICE), batch, self.runner)
        return torch.cat([prefilled, decoded]).float().cpu()

    def update(self, folder, **options):
        updater = self.runner.weight_updater
        return updater.update_weights_from_disk(str(folder), "auto", **options)

    def linear_layers(self):
        layers = self.model.named_modules()
        return {name: layer for name, layer in layers if isinstance(layer, LinearBase)}

    def taken(self):
        layers = self.model.named_modules()
        methods = {name: type(getattr(x, "quant_method", None)) for name, x in layers}
        return [name for name, kind in methods.items() if kind.__module__.startswith("octavo.")]

    def addresses(self):
        layers = map(self.model.get_submodule, self.taken())
        return [x.data_ptr() for layer in layers for x in tensors_of(layer)]

    @torch.no_grad()
    def mix(self, x, ids, weights):
        return self.model.get_submodule(EXPERTS)(x, StandardTopKOutput(weights, ids, None))


def expected_logits(model):
    return model(TOKENS[None]).logits[0, -2:].detach()


def assert_generates(folders, scratch, layers, ep_size=1):
    """From the first checkpoint and then from the second.

    SGLang's kernels for these weights are not installed, so each rank must have run Octavo's.
    """
    program = Path(__file__).with_name("sglang_engine.py")
    command = [sys.executable, program, *folders, str(ep_size), scratch / "out.pt"]
    run = subprocess.run(command, stderr=subprocess.PIPE, text=True, timeout=900, check=False)
    assert run.returncode == 0, run.stderr
    assert run.stderr.count(f"Octavo runs {layers} quantised layers") == RANKS
    for folder, generated in zip(folders, torch.load(scratch / "out.pt"), strict=True):
        assert generation_error(folder, *generated) < 0.02


def tensors_of(layer):
    """Its parameters, and what Octavo multiplies by."""
    weights = (each.weight for each in layer.quant_method.held)
    held = [x for weight in weights for x in vars(getattr(weight, "repacked", weight)).values()]
    return [*layer.parameters(), *(each for each in held if isinstance(each, torch.Tensor))]


def serve(folder, **options):
    """As a scheduler starts, which loads the plug-ins through their entry points.

    SGLang has one config for a process, so only the latest model can run.
    """
    load_plugins()
    model_batch._SERVED_MODEL_SCOPE.close()
    if bootstrap._PARALLEL_INITIALISED:
        model_batch.destroy_model_parallel()
        model_batch.destroy_distributed_environment()
        bootstrap._PARALLEL_INITIALISED = False
    reset_context()
    arguments = ServerArgs(**options_of(folder, **options))
    arguments.resolve_once()
    with mock.patch.multiple(
        model_batch, get_tokenizer=mock.DEFAULT, configure_logger=mock.DEFAULT
    ):
        runner, *_ = model_batch._load_rank_model(
            arguments, PortArgs.init_new(arguments), 0, 0, False
        )
    return Served(runner.torch_runner)


def built(folder, overrides=None, **options):
    """The model with no weights. SGLang's kernels can be chosen here, though they cannot run.

    `overrides` are settings that SGLang would refuse on a CPU.
    """

    def build(model_config, **_):
        get_context().override("test", **overrides or {})
        config = build_model_selection_load_config(None)
        with loader.set_default_torch_dtype(model_config.dtype):
            quantization = loader._get_quantization_config(model_config, config)
            model = loader._initialize_model(model_config, config, quantization)
        return mock.Mock(model=model, model_config=model_config)

    with mock.patch.object(model_batch, "ModelRunner", build):
        return serve(folder, **options).model
