"""Whether Octavo may take the layers of the model that vLLM is building, and why if not."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from vllm import envs
from vllm.platforms import current_platform

from octavo._devices import why_unusable

# The other loaders bring weights that some kernel has already rearranged.
_CHECKPOINT_LOADERS = {
    "auto", "dummy", "fastsafetensors", "hf", "instanttensor", "mistral", "npcache", "pt",
    "runai_streamer", "safetensors",
}  # fmt: skip


@dataclass(frozen=True)
class Build:
    may_take_layers: bool
    is_outermost: bool  # A model with several modalities builds others within itself.
    reasons: set[str]


_build: ContextVar[Build | None] = ContextVar("octavo_build", default=None)


@contextmanager
def building(why_not: str | None) -> Iterator[Build]:
    outer = _build.get()
    may_take = why_not is None and (outer is None or outer.may_take_layers)
    build = Build(may_take, outer is None, outer.reasons if outer else set())
    token = _build.set(build)
    try:
        if why_not:
            declined(why_not)
        yield build
    finally:
        _build.reset(token)


def may_take_layers() -> bool:
    return (build := _build.get()) is not None and build.may_take_layers


def declined(reason: str) -> None:
    if build := _build.get():
        build.reasons.add(reason)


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


def why_not_model(model_class: type, dtype: torch.dtype) -> str | None:
    if any(each.__module__.startswith("vllm.models.") for each in model_class.__mro__):
        return f"{model_class.__name__} has kernels of its own, which may read the layers' weights"
    if current_platform.is_cpu():
        return None
    if not current_platform.is_cuda():
        return f"Octavo does not run on {current_platform.device_name}"
    if dtype == torch.float32:
        return "Octavo is slow for float32 on a GPU"
    return why_unusable(torch.cuda.current_device())
