"""Finds a checkpoint's quantised weights, with the reader for the family that its config names."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from octavo._formats import awq, compressed_tensors, fp8, gpt_oss, gptq, modelopt, qserve
from octavo._formats.files import TensorFiles
from octavo._formats.settings import Settings, read_json
from octavo._formats.source import Source

_READERS: dict[str, Callable[[Settings, TensorFiles], Iterator[Source]]] = {
    method: family.sources
    for family in (fp8, compressed_tensors, gptq, awq, modelopt, gpt_oss, qserve)
    for method in family.METHODS
}
CONFIG_KEYS: tuple[str, ...] = ("quantization_config", "compression_config")
# Older writers put their settings in a file of their own.
SETTINGS_FILES = {
    "hf_quant_config.json": "modelopt",
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
}
# A result would be wrong without these.
_REFUSED = {
    "pre_quant_scale": "factors for a layer's inputs",
    "act.scales": "factors for a layer's inputs",
    "svdquant_lora_a": "low-rank corrections",
}
# Inputs get their scales as they come, and the KV cache is not quantised.
_UNNEEDED = (
    "input_scale", "input_zero_point", "input_global_scale", "input_scale_ub", "activation_scale",
    "qscale_act", "output_scale", "q_scale", "k_scale", "v_scale", "kv_scale",
)  # fmt: skip


def settings_in(path: Path, config: dict[str, Any]) -> list[Settings]:
    """`config` is what the file at `path` holds. A part of the model may have its own."""
    if found := list(_nested(path, config, "")):
        return found
    for name, method in SETTINGS_FILES.items():
        if (other := path.with_name(name)).exists():
            return [Settings(other, "", {"quant_method": method} | read_json(other))]
    return []


def sources_in(files: TensorFiles, settings: list[Settings]) -> list[Source]:
    found: dict[str, Source] = {}
    for each in settings:
        default = "modelopt" if each.has("quant_algo") else None
        for source in _READERS[each.choice("quant_method", *_READERS, default=default)](
            each, files
        ):
            found.setdefault(source.name, source)
    for source in qserve.sources(Settings(files.name, "", {}), files):
        found.setdefault(source.name, source)
    for key, entry in files.entries.items() if not settings else ():
        if key.endswith((".qweight", ".weight_packed")) and entry.dtype != torch.int8:
            raise files.refusal(key, "a quantization_config in config.json that describes it")
    for key in files.entries if found else ():
        for ending, meaning in _REFUSED.items():
            if key.endswith(ending):
                raise files.refusal(key, f"no such tensor, as Octavo applies no {meaning}")
    return list(found.values())


def is_unneeded(files: TensorFiles, key: str) -> bool:
    """Of a tensor that the model has no place for. GPTQ's writers once gave every layer a bias."""
    return key.endswith(_UNNEEDED) or (key.endswith(".bias") and not files.read(key).any())


def _nested(path: Path, config: dict[str, Any], prefix: str) -> Iterator[Settings]:
    for key, value in config.items():
        if key in CONFIG_KEYS and value is not None:
            yield Settings(path, prefix + key, value)
        elif isinstance(value, dict):
            yield from _nested(path, value, f"{prefix}{key}.")
