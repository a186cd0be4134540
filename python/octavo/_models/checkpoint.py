"""A checkpoint's files, its quantised weights, and the model that its config describes."""

import importlib
import json
import tempfile
from pathlib import Path
from typing import Any

from octavo._formats import reading
from octavo._formats.files import TensorFiles
from octavo._formats.settings import read_json
from octavo._models import folders

# Through these, a config could name code to download, or a quantiser of transformers' own.
_DROPPED_KEYS = ("auto_map", "attn_implementation", "experts_implementation", *reading.CONFIG_KEYS)


def transformers() -> Any:
    try:
        return importlib.import_module("transformers")
    except ImportError as error:
        raise RuntimeError("checkpoints need transformers: pip install 'octavo[models]'") from error


class Checkpoint:
    """It reads only the config and the files' headers."""

    def __init__(
        self, source: str | Path, revision: str | None = None, is_whole: bool = False
    ) -> None:
        transformers()
        self.folder = folders.find_folder(source, revision, is_whole)
        self.config_path = self.folder / "config.json"
        self.config = read_json(self.config_path)
        self.settings = reading.settings_in(self.config_path, self.config)
        self.files = TensorFiles(self.folder)
        self.sources = reading.sources_in(self.files, self.settings)

    @property
    def is_quantized(self) -> bool:
        has_scales = any(key.endswith("_scale_inv") for key in self.files.entries)
        return bool(self.sources or (self.settings and has_scales))

    def model_config(self) -> tuple[Any, Any]:
        """The model's class and its config, from the installed transformers alone."""
        library, content = transformers(), _without_code(self.config)
        named = (getattr(library, str(name), None) for name in content.get("architectures") or [])
        model_class = next((each for each in named if hasattr(each, "_from_config")), None)
        kind = content.get("model_type")
        if not isinstance(kind, str) or kind not in library.CONFIG_MAPPING:
            if model_class is None:
                raise ValueError(
                    f"{self.config_path}: model_type: expected one that transformers "
                    f"{library.__version__} has, as a checkpoint's own code is never run, "
                    f"got {kind!r}"
                )
            content["model_type"] = model_class.config_class.model_type
        try:
            with tempfile.TemporaryDirectory() as folder:
                (Path(folder) / "config.json").write_text(json.dumps(content))
                config = library.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:  # Configs check their settings in every way.
            raise self.refusal_of_settings(error) from error
        return model_class or library.AutoModelForCausalLM, config

    def refusal_of_settings(self, error: Exception) -> ValueError:
        kind = self.config.get("model_type")
        return ValueError(f"{self.config_path}: expected settings that {kind} accepts: {error!r}")


def _without_code(content: Any) -> Any:
    if not isinstance(content, dict):
        return content
    return {
        key: _without_code(value)
        for key, value in content.items()
        if not key.lstrip("_").startswith(_DROPPED_KEYS)
    }
