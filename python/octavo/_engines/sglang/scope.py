"""The engines and models in which Octavo leaves every layer, or every MoE layer, to SGLang."""

from typing import Any

from sglang.srt.configs.load_config import LoadFormat
from sglang.srt.layers.moe.utils import get_moe_a2a_backend, get_moe_runner_backend
from sglang.srt.runtime_context import get_exec, get_lora, get_model, get_parallel

# The other loaders bring weights that some kernel has already rearranged, or load them in stages.
_CHECKPOINT_LOADERS = {
    "auto", "dummy", "fastsafetensors", "instanttensor", "mistral", "npcache", "pt",
    "runai_streamer", "safetensors",
}  # fmt: skip
# Many other models hand a layer's weights to fused kernels, or give it inputs that are quantised.
MODELS = {
    "gemma2.Gemma2ForCausalLM", "gemma3_causal.Gemma3ForCausalLM", "glm4.Glm4ForCausalLM",
    "granite.GraniteForCausalLM", "llama.LlamaForCausalLM", "llama.Phi3ForCausalLM",
    "mistral.MistralForCausalLM", "mixtral.MixtralForCausalLM", "olmo2.Olmo2ForCausalLM",
    "qwen2.Qwen2ForCausalLM", "qwen3.Qwen3ForCausalLM", "qwen3_moe.Qwen3MoeForCausalLM",
}  # fmt: skip
# These keep the gate before up, and want the router's choices in full, with local ids.
_PLAIN_RUNNERS = {"deep_gemm", "marlin", "triton"}
# What the experts of those models have. With other options, each of SGLang's runners has its own
# convention, and the model makes up for it.
_SWIGLU = {
    "activation": "silu", "is_gated": True, "apply_router_weight_on_input": False,
    "no_combine": False, "no_combine_rows": False, "routed_scaling_factor": None,
    "gemm1_alpha": None, "gemm1_beta": None, "gemm1_clamp_limit": None, "swiglu_limit": None,
}  # fmt: skip


def why_not_engine(load_config: Any) -> str | None:
    load_format = load_config.load_format
    name = load_format.value if isinstance(load_format, LoadFormat) else load_format.__name__
    if name not in _CHECKPOINT_LOADERS:
        return f"the load format {name} may hold weights in the layout of SGLang's kernels"
    model, settings = get_model(), get_exec()
    if (
        model.weight_cache_mode != "off"
        or model.remote_instance_weight_loader_start_seed_via_transfer_engine
    ):
        return "this engine shares its weights with others, which expect SGLang's layout"
    if settings.offload.cpu_offload_gb > 0 or settings.offload.offload_group_size > 0:
        return "Octavo's weights cannot be offloaded"
    if settings.kernel.enable_nvidia_megakernel:
        return "the megakernel reads the layers' weights"
    if settings.graph.cuda_graph_persistence:
        return "saved CUDA graphs may have been captured without Octavo"
    if settings.deterministic.rl_on_policy_target:
        return "the results must match a trainer's bit for bit"
    return None


def why_not_model(model_class: type) -> str | None:
    if (
        f"{model_class.__module__}.{model_class.__name__}".removeprefix("sglang.srt.models.")
        in MODELS
    ):
        return None
    return f"{model_class.__name__} is not among the models that Octavo was tested in"


def why_not_experts(layer: Any) -> str | None:
    if not (backend := get_moe_runner_backend()).is_auto():
        return f"--moe-runner-backend is set to {backend.value}"
    if not (backend := get_moe_a2a_backend()).is_none():
        return f"Octavo's experts do not take tokens from {backend.value}"
    if (backend := layer.runner_backend) and backend.value not in _PLAIN_RUNNERS:
        return f"SGLang loads and routes these experts for {backend.value}"
    if get_lora().enable_lora:
        return "LoRA needs the values between an expert's two products"
    if get_exec().moe.enable_eplb or get_parallel().dwdp_size > 1:
        return "Octavo's experts cannot be moved between ranks"
    config = layer.moe_runner_config
    if layer.with_bias or any(getattr(config, name) != value for name, value in _SWIGLU.items()):
        return "Octavo takes only plain SwiGLU experts from SGLang"
    return None
