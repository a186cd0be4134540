"""The plug-in for vLLM. This is its entry point, which alone can be imported without vLLM."""

import functools
import importlib
import importlib.metadata
import logging
from typing import Any

import octavo

SETTING = "octavo"
TESTED_VERSION = "0.36"

logger = logging.getLogger("vllm.octavo")  # Under vLLM's own, which has the handlers.


@functools.cache
def register() -> None:
    """vLLM calls this in every process, before it has a config.

    The setting is in the config, because that reaches workers which the environment may not. So
    this hooks only the start of a worker, and the rest waits until one asks for Octavo.
    """
    try:
        from vllm.v1.worker.worker_base import WorkerBase
    except ImportError as error:  # This must not stop an engine that never asked for Octavo.
        logger.warning("%s", _misfit(error))
        return
    start = WorkerBase.__init__

    @functools.wraps(start)
    def starting(worker: Any, *arguments: Any, **options: Any) -> None:
        start(worker, *arguments, **options)
        if is_on(config := getattr(worker, "vllm_config", None)):
            _turn_on(config)

    WorkerBase.__init__ = starting


def is_on(config: Any) -> bool:
    settings = getattr(config, "additional_config", None)
    value = settings.get(SETTING, False) if isinstance(settings, dict) else False
    if not isinstance(value, bool):
        raise ValueError(f'additional_config["{SETTING}"]: expected true or false, got {value!r}')
    return value


def _turn_on(config: Any) -> None:
    try:
        hooks = importlib.import_module(f"{__name__}.hooks")
    except ImportError as error:
        raise RuntimeError(_misfit(error)) from error
    hooks.install()
    # The compile cache's key covers these settings, and no plug-in's code.
    config.additional_config[f"{SETTING}_cache_key"] = hooks.cache_key(config)
    if not (version := importlib.metadata.version("vllm")).startswith(f"{TESTED_VERSION}."):
        logger.warning("Octavo was tested with vLLM %s, and this is %s.", TESTED_VERSION, version)


def _misfit(error: Exception) -> str:
    return (
        f"Octavo {octavo.__version__} cannot be turned on in vLLM "
        f"{importlib.metadata.version('vllm')}, as its hooks are for {TESTED_VERSION}: {error}"
    )
