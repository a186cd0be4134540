"""Reads a `quantization_config`. Which layers are quantised is left to the tensors to say."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from octavo._operands import InputFormat

StoredBlock = tuple[int | None, int | None]
"""`None` stands for a whole axis."""

# What compressed-tensors calls each 8-bit type.
NUMBER_TYPES: dict[str, InputFormat] = {"float": "fp8", "int": "int8"}
_LAYOUTS = ("float-quantized", "int-quantized", "naive-quantized")  # Those with a code to a byte.


@dataclass(frozen=True)
class Scheme:
    """One way in which a checkpoint's weights are quantised, and the inputs that go with it."""

    format: str
    block: StoredBlock | None
    """`None` for packed weights, whose tensors say the rest."""
    input_format: InputFormat | None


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


def schemes(path: Path, config: dict[str, Any], prefix: str = "") -> list[Scheme]:
    """Those that the checkpoint's weights may follow. Refuses what Octavo cannot run."""
    found = []
    for key, value in config.items():
        if key == "quantization_config" and value is not None:
            section = _Section(path, prefix + key, value)
            found += _READERS[section.choice("quant_method", *_READERS)](section)
        elif isinstance(value, dict):
            # A part of the model, such as `text_config`, may have its own.
            found += schemes(path, value, f"{prefix}{key}.")
    return found


def _read_fp8(section: _Section) -> list[Scheme]:
    section.choice("fmt", "e4m3", None)
    section.choice("expert_dtype", "fp8", None)
    by_tensor = section.content.get("weight_block_size") is None
    return [Scheme("fp8", (None, None) if by_tensor else section.block("weight_block_size"), "fp8")]


def _read_qserve(section: _Section) -> list[Scheme]:
    section.choice("wbits", 4, None)
    section.choice("group_size", 128, -1, None)
    return [Scheme("qserve", None, "none" if section.content.get("abits") == 16 else None)]


def _read_compressed_tensors(section: _Section) -> list[Scheme]:
    section.choice("format", *_LAYOUTS, "mixed-precision")
    section.choice("transform_config", {}, None)
    if section.content.get("sparsity_config"):
        section.section("sparsity_config").choice("format", "dense")
    groups = section.section("config_groups")
    return [_read_group(groups.section(name)) for name in groups.content]


def _read_group(group: _Section) -> Scheme:
    weights = group.section("weights")
    format = NUMBER_TYPES[weights.choice("type", *NUMBER_TYPES)]
    weights.choice("num_bits", 8)
    weights.choice("symmetric", True, None)
    group.choice("format", *_LAYOUTS, None)
    strategy = weights.choice("strategy", "block", "channel", "tensor")
    whole_rows = (1 if strategy == "channel" else None), None
    block = weights.block("block_structure") if strategy == "block" else whole_rows
    return Scheme(format, block, _input_format(group, format))


def _input_format(group: _Section, own: InputFormat) -> InputFormat:
    """Inputs get their scales as they come, so stored scales and zero points do not matter."""
    if group.content.get("input_activations") is None:
        return "none"
    inputs = group.section("input_activations")
    if inputs.content.get("num_bits") == 8:
        return NUMBER_TYPES[inputs.choice("type", *NUMBER_TYPES)]
    return "none" if inputs.content.get("num_bits") == 16 else own


_READERS = {"fp8": _read_fp8, "compressed-tensors": _read_compressed_tensors, "qoq": _read_qserve}
