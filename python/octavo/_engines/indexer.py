"""Whether Octavo scores keys for the sparse-attention indexer of an engine's model."""

from collections.abc import Callable
from typing import Any

import torch

from octavo._engines.engine import Engine
from octavo._engines.scope import why_not_platform


def offer_indexer(engine: Engine, hf_config: Any, platform: Any, take: Callable[[], None]) -> None:
    """The engines' calls do not say whose they are, so `take` holds for the whole process."""
    if getattr(hf_config, "index_topk", None) is None:
        return
    why_not = why_not_platform(platform, torch.bfloat16)
    if not why_not and platform.is_cuda() and torch.cuda.get_device_capability()[0] > 9:
        why_not = "its keys have other formats on this GPU"
    if why_not:
        engine.logger.info("%s scores the indexer's keys, as %s.", engine.name, why_not)
    else:
        take()
        engine.logger.info("Octavo scores the indexer's keys.")
