"""How a plug-in is turned on, and how it hooks an engine's private functions."""

import importlib
import importlib.metadata
import logging
import sys
from collections.abc import Callable
from typing import Any

import octavo

SETTING = "octavo"


class Engine:
    def __init__(self, name: str, tested_version: str, settings_name: str) -> None:
        self.name, self.package = name, name.lower()
        self.tested_version, self.settings_name = tested_version, settings_name
        self.logger = logging.getLogger(f"{self.package}.octavo")  # It gets the engine's handlers.
        self._hooks: Any = None

    def is_on(self, settings: object) -> bool:
        value = settings.get(SETTING, False) if isinstance(settings, dict) else False
        if not isinstance(value, bool):
            raise ValueError(
                f'{self.settings_name}["{SETTING}"]: expected true or false, got {value!r}'
            )
        return value

    def hooks(self) -> Any:
        """The module of hooks, installed once.

        It imports by name all that it hooks, so one that is missing stops all of them.
        """
        if self._hooks is None:
            try:
                hooks = importlib.import_module(f"{__package__}.{self.package}.hooks")
            except (ImportError, AttributeError) as error:
                raise RuntimeError(self.misfit(error)) from error
            hooks.install()
            self._hooks = hooks
            if not self.version().startswith(f"{self.tested_version}."):
                self.logger.warning(
                    "Octavo was tested with %s %s, and this is %s.",
                    self.name, self.tested_version, self.version(),
                )  # fmt: skip
        return self._hooks

    def version(self) -> str:
        return importlib.metadata.version(self.package)

    def misfit(self, error: Exception) -> str:
        return (
            f"Octavo {octavo.__version__} cannot be turned on in {self.name} {self.version()}, "
            f"as its hooks are for {self.tested_version}: {error}"
        )

    def replace(self, stock: Callable[..., Any], ours: Callable[..., Any]) -> None:
        """Also in each of the engine's modules that has already imported it."""
        for name, module in list(sys.modules.items()):
            if (
                name.startswith(f"{self.package}.")
                and getattr(module, "__dict__", {}).get(stock.__name__) is stock
            ):
                setattr(module, stock.__name__, ours)
