"""The plug-in for SGLang. This is its entry point, which alone can be imported without SGLang."""

import functools
from typing import Any

from octavo._engines.engine import SETTING, Engine

SGLANG = Engine("SGLang", "1.0", "model_loader_extra_config")


@functools.cache
def register() -> None:
    """SGLang calls this as it starts a process, before it has a config.

    It refuses a loader's settings that it does not know. So a worker that was started without its
    plug-ins stops, and does not quietly run other kernels.
    """
    from sglang.srt.plugins.hook_registry import HookRegistry

    HookRegistry.register("sglang.srt.configs.load_config.LoadConfig.__post_init__", _take_setting)


def _take_setting(_: None, load_config: Any) -> None:
    settings = load_config.model_loader_extra_config
    if isinstance(settings, dict) and SETTING in settings:
        load_config.uses_octavo = SGLANG.is_on(settings)
        # Later loaders are made from the same dict, and must find the setting too.
        load_config.model_loader_extra_config = {
            name: value for name, value in settings.items() if name != SETTING
        }
        if load_config.uses_octavo:
            SGLANG.hooks()
