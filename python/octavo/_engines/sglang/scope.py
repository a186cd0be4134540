"""The engines and models in which Octavo leaves every layer to SGLang."""

from typing import Any

from sglang.srt.configs.load_config import LoadFormat
from sglang.srt.runtime_context import get_exec, get_model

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
