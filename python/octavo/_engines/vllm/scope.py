"""The engines and models in which Octavo leaves every layer to vLLM."""

from typing import Any

from vllm import envs

# The other loaders bring weights that some kernel has already rearranged.
_CHECKPOINT_LOADERS = {
    "auto", "dummy", "fastsafetensors", "hf", "instanttensor", "mistral", "npcache", "pt",
    "runai_streamer", "safetensors",
}  # fmt: skip


def load_formats(config: Any) -> set[str]:
    """The model's, and its draft model's."""
    draft = getattr(config.speculative_config, "draft_load_config", None)
    return {each.load_format for each in (config.load_config, draft) if each is not None}


def why_not_engine(config: Any) -> str | None:
    """It leaves the GPU alone, as a worker may not have chosen one yet."""
    if others := load_formats(config) - _CHECKPOINT_LOADERS:
        return f"the load format {min(others)} may hold weights in the layout of vLLM's kernels"
    if getattr(config.model_share_config, "export", False):
        return "this engine shares its weights with others, which expect vLLM's layout"
    offload = config.offload_config
    if offload.uva.cpu_offload_gb > 0 or offload.prefetch.offload_group_size > 0:
        return "Octavo's weights cannot be offloaded"
    if envs.VLLM_STRICT_QUANT_SCHEME:
        return "VLLM_STRICT_QUANT_SCHEME is set, and Octavo chooses how to quantise inputs"
    return None


def why_not_model(model_class: type) -> str | None:
    if any(each.__module__.startswith("vllm.models.") for each in model_class.__mro__):
        return f"{model_class.__name__} has kernels of its own, which may read the layers' weights"
    return None
