"""Reads a `quantization_config`. Which layers are quantised is left to the tensors to say."""

from pathlib import Path
from typing import Any

StoredBlock = tuple[int | None, int | None]
"""`None` stands for a whole axis."""


class _Section:
    def __init__(self, path: Path, key: str, content: object) -> None:
        self._path, self._key = path, key
        if not isinstance(content, dict):
            raise ValueError(f"{path}: {key}: expected an object, got {content!r}")
        self.content: dict[str, Any] = content

    def refusal(self, key: str, expected: str) -> ValueError:
        return ValueError(
            f"{self._path}: {self._key}.{key}: expected {expected}, got {self.content.get(key)!r}"
        )

    def section(self, key: str) -> "_Section":
        return _Section(self._path, f"{self._key}.{key}", self.content.get(key))

    def choice(self, key: str, *choices: object) -> Any:
        """A `None` among the choices lets the key be left out."""
        if self.content.get(key) not in choices:
            raise self.refusal(key, " or ".join(repr(each) for each in choices if each is not None))
        return self.content.get(key)

    def block(self, key: str) -> StoredBlock:
        match self.content.get(key):
            case [int(rows), int(cols)] if min(rows, cols) > 0:
                return rows, cols
        raise self.refusal(key, "two positive sizes")


def fp8_blocks(path: Path, config: dict[str, Any], prefix: str = "") -> list[StoredBlock]:
    """The blocks that the checkpoint's FP8 weights may have. Refuses what Octavo cannot run."""
    blocks = []
    for key, value in config.items():
        if key == "quantization_config" and value is not None:
            blocks += _blocks_of(_Section(path, prefix + key, value))
        elif isinstance(value, dict):
            # A part of the model, such as `text_config`, may have its own.
            blocks += fp8_blocks(path, value, f"{prefix}{key}.")
    return blocks


def _blocks_of(section: _Section) -> list[StoredBlock]:
    method = section.choice("quant_method", "fp8", "compressed-tensors", "qoq")
    if method == "qoq":
        section.choice("wbits", 4, None)
        section.choice("group_size", 128, -1, None)
        return []
    if method == "fp8":
        section.choice("fmt", "e4m3", None)
        section.choice("expert_dtype", "fp8", None)
        by_tensor = section.content.get("weight_block_size") is None
        return [(None, None) if by_tensor else section.block("weight_block_size")]
    section.choice("format", "float-quantized", "naive-quantized", "mixed-precision")
    section.choice("transform_config", {}, None)
    if section.content.get("sparsity_config"):
        section.section("sparsity_config").choice("format", "dense")
    groups = section.section("config_groups")
    return [_block_of(groups.section(name).section("weights")) for name in groups.content]


def _block_of(weights: _Section) -> StoredBlock:
    weights.choice("type", "float")
    weights.choice("num_bits", 8)
    weights.choice("symmetric", True, None)
    strategy = weights.choice("strategy", "block", "channel", "tensor")
    if strategy == "block":
        return weights.block("block_structure")
    return (1 if strategy == "channel" else None), None
