"""Starts vLLM's workers on the CPU, where its own models, layers and loaders then run.

vLLM's wheel has no CPU kernels, so PyTorch stands in for attention, for unquantised layers, for
the rounding that gives a fused FP8 layer one scale, and for the exchanges of data parallelism.
"""

import importlib
import os
import tempfile
from dataclasses import dataclass

os.environ |= {"VLLM_TARGET_DEVICE": "cpu", "CUDA_VISIBLE_DEVICES": "", "VLLM_NO_USAGE_STATS": "1"}

import torch
import torch.nn.functional as F
from vllm import ModelRegistry, _custom_ops
from vllm.compilation.passes.utility.fix_functionalization import FixFunctionalizationPass
from vllm.config import CompilationMode, LoadConfig, VllmConfig, set_current_vllm_config
from vllm.distributed import (
    GroupCoordinator,
    destroy_distributed_environment,
    destroy_model_parallel,
    init_distributed_environment,
    initialize_model_parallel,
)
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers import utils
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.quantization import auto_awq, auto_gptq
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.model_loader.reload.inplace import reload_weights
from vllm.model_executor.models.gpt_oss import GptOssForCausalLM
from vllm.model_executor.models.llama import LlamaForCausalLM
from vllm.model_executor.models.qwen3_moe import Qwen3MoeForCausalLM
from vllm.v1.worker.worker_base import WorkerWrapperBase

from served import EXPERTS, TOKENS


def attend(layer, *operands):
    """A sink is one more logit, which has no value."""
    q, k, v = (x.unflatten(1, (-1, layer.head_size)).transpose(0, 1).float() for x in operands)
    k, v = (x.repeat_interleave(len(q) // len(x), 0) for x in (k, v))
    logits = q @ k.mT * layer.impl.scale + torch.full((q.shape[1],) * 2, -torch.inf).triu(1)
    sinks = layer.impl.sinks if layer.has_sink else torch.full((len(q),), -torch.inf)
    weights = (logits - logits.logsumexp(2, True).logaddexp(sinks[:, None, None])).exp()
    return (weights @ v).transpose(0, 1).flatten(1).to(operands[0].dtype)


def all_gather(group, tensors, dim, sizes):
    """Every rank has as many tokens here."""
    return [group.all_gather(x, dim) for x in tensors]


def reduce_scatter(group, x, dim, sizes):
    return group.all_reduce(x).split(sizes, dim)[group.rank_in_group]


Attention.forward = attend
FixFunctionalizationPass.__call__ = lambda *_: None  # It looks up vLLM's kernels.
GroupCoordinator.all_gatherv, GroupCoordinator.reduce_scatterv = all_gather, reduce_scatter
_custom_ops.scaled_fp8_quant = lambda x, scale: ((x / scale).to(torch.float8_e4m3fn), scale)
utils.dispatch_cpu_unquantized_gemm = lambda layer, **_: setattr(layer, "cpu_linear", F.linear)
auto_gptq.verify_marlin_supported = lambda **_: None  # It admits 8 bits only on a GPU.
auto_awq.AutoAWQConfig.get_min_capability = staticmethod(lambda: -1)  # That is a CPU's.
# Given only its name, vLLM would inspect each class in a process of its own.
for architecture in (GptOssForCausalLM, LlamaForCausalLM, Qwen3MoeForCausalLM):
    ModelRegistry.register_model(architecture.__name__, architecture)


def config_of(folder, setting=True, **options):
    defaults = {"dtype": "bfloat16", "max_model_len": 64, "enforce_eager": True}
    return EngineArgs(
        model=str(folder),
        skip_tokenizer_init=True,
        worker_cls="vllm.v1.worker.worker_base.WorkerBase",
        compilation_config={"custom_ops": ["none"]},
        additional_config={} if setting is None else {"octavo": setting},
        **defaults | options,
    ).create_engine_config()


def start_worker(config, rank=0, store=None):
    """As an executor does, which loads the plug-ins through their entry points."""
    parallel = config.parallel_config
    world = parallel.world_size
    if parallel.data_parallel_size > 1:
        parallel.data_parallel_rank, rank = rank, 0
    address = f"file://{store or tempfile.mkdtemp()}/store"
    options = {"vllm_config": config, "local_rank": rank, "rank": rank}
    WorkerWrapperBase(rank).init_worker([options | {"distributed_init_method": address}] * world)
    with set_current_vllm_config(config):
        init_distributed_environment(world, rank, address, rank, backend="gloo")
        destroy_model_parallel()  # The groups depend on the model.
        initialize_model_parallel(
            parallel.tensor_parallel_size, 1, parallel.prefill_context_parallel_size, backend="gloo"
        )


@dataclass
class Served:
    config: VllmConfig
    model: torch.nn.Module

    @staticmethod
    def by(config, rank=0, store=None):
        start_worker(config, rank, store)
        with set_current_vllm_config(config):
            return Served(config, get_model(vllm_config=config))

    @torch.no_grad()
    def logits(self, tokens=TOKENS):
        counts = torch.tensor([len(tokens)] * self.config.parallel_config.data_parallel_size)
        context = set_forward_context(None, self.config, len(tokens), counts)
        with set_current_vllm_config(self.config), context:
            hidden = self.model(tokens, torch.arange(len(tokens)))
            return self.model.compute_logits(hidden).float()

    def update(self, folder):
        with set_current_vllm_config(self.config):
            reload_weights(
                self.config, self.model, None, str(folder), True, load_config=LoadConfig()
            )

    def linear_layers(self):
        layers = self.model.named_modules()
        return {name: layer for name, layer in layers if isinstance(layer, LinearBase)}

    def taken(self):
        names = (name for name, _ in self.model.named_parameters())
        return list(dict.fromkeys(x.rpartition(".")[0] for x in names if "octavo_scales" in x))

    def experts(self):
        return self.model.get_submodule(f"{EXPERTS}.routed_experts")

    @torch.no_grad()
    def mix(self, x, ids, weights):
        return self.experts().forward_modular(x, weights, ids)


def serve(folder, **options):
    return Served.by(config_of(folder, **options))


def serve_compiled(folder, **options):
    """With vLLM's own compiler and passes, which it would otherwise use only on a GPU."""
    config = config_of(folder, enforce_eager=False, **options)
    compilation = config.compilation_config
    compilation.mode, compilation.ir_enable_torch_wrap = CompilationMode.VLLM_COMPILE, True
    compilation.splitting_ops, compilation.compile_sizes = [], []
    compilation.pass_config.fuse_norm_quant = compilation.pass_config.fuse_act_quant = False
    return Served.by(config)


def built(config):
    """Its stock kernels can be chosen here, though they cannot run."""
    start_worker(config)
    return importlib.import_module("vllm.model_executor.model_loader.utils").initialize_model(
        config
    )


def run_rank(rank, configs, store):
    """The body of a spawned worker."""
    models = (Served.by(config, rank, store) for config in configs)
    torch.save([(each.taken(), each.logits()) for each in models], f"{store}/{rank}.pt")
    # Gloo's threads can abort a process that exits while they still run.
    torch.distributed.barrier()
    destroy_model_parallel()
    destroy_distributed_environment()
