"""The plug-in for vLLM. This is its entry point, which alone can be imported without vLLM."""

import functools
from typing import Any

from octavo._engines.engine import SETTING, Engine

VLLM = Engine("vLLM", "0.36", "additional_config")


@functools.cache
def register() -> None:
    """vLLM calls this in every process, before it has a config.

    The setting is in the config, because that reaches workers which the environment may not. So
    this hooks only the start of a worker, and the rest waits until one asks for Octavo.
    """
    try:
        from vllm.v1.worker.worker_base import WorkerBase
    except ImportError as error:  # This must not stop an engine that never asked for Octavo.
        VLLM.logger.warning(VLLM.misfit(error))
        return
    start = WorkerBase.__init__

    @functools.wraps(start)
    def starting(worker: Any, *arguments: Any, **options: Any) -> None:
        start(worker, *arguments, **options)
        config = getattr(worker, "vllm_config", None)
        settings: Any = getattr(config, "additional_config", None)
        if VLLM.is_on(settings):
            # The compile cache's key covers these settings, and no plug-in's code.
            settings[f"{SETTING}_cache_key"] = VLLM.hooks().cache_key(config)

    WorkerBase.__init__ = starting
