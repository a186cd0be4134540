"""A transformers model with no weights yet, built from the installed package's code alone."""

import importlib
import json
import tempfile
import threading
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

SCALE_SUFFIXES = ("_scale_inv", "_scale")
# Through these, a config could name code to download, or a quantiser of transformers' own.
_DROPPED_KEYS = ("auto_map", "attn_implementation", "experts_implementation", "quantization_config")


def transformers() -> Any:
    try:
        return importlib.import_module("transformers")
    except ImportError as error:
        raise RuntimeError("checkpoints need transformers: pip install 'octavo[models]'") from error


def build(path: Path, content: dict[str, Any], dtype: torch.dtype | None) -> Any:
    """Its parameters are on the meta device. Its buffers are real, as files leave some out."""
    library = transformers()
    kind = content.get("model_type")
    if not isinstance(kind, str) or kind not in library.CONFIG_MAPPING:
        raise ValueError(
            f"{path}: model_type: expected one that transformers {library.__version__} has, "
            f"as a checkpoint's own code is never run, got {kind!r}"
        )
    try:
        return _build(library, content, dtype)
    except Exception as error:  # Models check their settings in every way, or not at all.
        raise ValueError(f"{path}: expected settings that {kind} accepts: {error!r}") from error


def _build(library: Any, content: dict[str, Any], dtype: torch.dtype | None) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(_without_code(content)))
        config = library.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    dtype = dtype or config.dtype or torch.bfloat16
    named = (getattr(library, name, None) for name in config.architectures or [])
    model_class = next((each for each in named if hasattr(each, "_from_config")), None)
    make = model_class._from_config if model_class else library.AutoModelForCausalLM.from_config
    thread = threading.get_ident()

    def to_meta(_module: nn.Module, _name: str, parameter: nn.Parameter) -> nn.Parameter | None:
        if parameter.is_meta or threading.get_ident() != thread:
            return None
        return nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with nn.modules.module.register_module_parameter_registration_hook(to_meta):  # type: ignore[arg-type]
        return make(config, dtype=dtype).eval()


def recompute(model: Any, names: Sequence[str]) -> bool:
    """Fills in a tensor that the model never saves, such as a table of sines."""
    patterns = getattr(model, "_keys_to_ignore_on_save", None) or ()
    if not all(name.endswith(tuple(patterns)) for name in names):
        return False
    for name in names:
        owner = model.get_submodule(name.rpartition(".")[0])
        model._init_weights(owner.to_empty(device="cpu", recurse=False))
    return True


def model_names(model: Any, keys: Iterable[str]) -> dict[str, str]:
    """From the model's name for each tensor to the checkpoint's."""
    mapping = importlib.import_module("transformers.conversion_mapping")
    rename = importlib.import_module("transformers.core_model_loading").WeightRenaming
    renamings = [
        each for each in mapping.get_model_conversion_mapping(model) if isinstance(each, rename)
    ]
    roots = {name.partition(".")[0] for name in model.state_dict()}
    prefix = f"{model.base_model_prefix}."
    names = {}
    for key in keys:
        # Some renamings know only the weight's name, and its scales must follow it.
        suffix = next((each for each in SCALE_SUFFIXES if key.endswith(f"weight{each}")), "")
        name = key.removesuffix(suffix)
        for renaming in renamings:
            name = renaming.rename_source_key(name)[0]
        # A body and a whole model load each other's files.
        if name.partition(".")[0] not in roots:
            name = name.removeprefix(prefix) if name.startswith(prefix) else prefix + name
        names[name + suffix] = key
    return names


def _without_code(content: Any) -> Any:
    if not isinstance(content, dict):
        return content
    return {
        key: _without_code(value)
        for key, value in content.items()
        if not key.lstrip("_").startswith(_DROPPED_KEYS)
    }
