"""A checkpoint's folder: its JSON and its safetensors files. Nothing else is ever read as data."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

INDEX = "model.safetensors.index.json"
# What travels with the weights, besides config.json.
COMPANIONS = (
    "tokenizer*", "*.model", "*.tiktoken", "vocab.*", "merges.txt", "added_tokens.json",
    "special_tokens_map.json", "chat_template.*", "generation_config.json",
    "*processor_config.json", "LICENSE*", "NOTICE*",
)  # fmt: skip
NEVER = ("*.py", "*/*")


def find_folder(source: str | Path) -> Path:
    """A folder as it is, or else a download from the hub."""
    if Path(source).expanduser().is_dir():
        return Path(source).expanduser()
    if not isinstance(source, str) or source.startswith((".", "/", "~")) or Path(source).exists():
        raise FileNotFoundError(f"{source}: expected a checkpoint's folder, but there is none")
    from huggingface_hub import snapshot_download

    wanted = ["config.json", "model*.safetensors", INDEX, *COMPANIONS]
    try:
        return Path(snapshot_download(source, allow_patterns=wanted, ignore_patterns=list(NEVER)))
    except (OSError, ValueError) as error:
        reason = str(error).partition("\n")[0]
        raise FileNotFoundError(
            f"{source}: expected a folder or a model on the hub: {reason}"
        ) from error


def read_json(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise FileNotFoundError(f"{path}: expected this file, but there is none")
    try:
        content = json.loads(path.read_bytes())  # From bytes it allows a byte-order mark.
    except ValueError as error:
        raise ValueError(f"{path}: expected JSON: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path}: expected a JSON object, got {type(content).__name__}")
    return content


@dataclass(frozen=True)
class Entry:
    path: Path
    dtype: str
    """As safetensors names it."""


class TensorFiles:
    """Reads every file's header at once, and then keeps one file open at a time."""

    def __init__(self, folder: Path) -> None:
        self.entries: dict[str, Entry] = {}
        self._open: tuple[Path, Any] | None = None
        listed = _listed_in(folder)
        self.paths = sorted(set(listed.values())) or _unlisted_in(folder)
        self.source = (
            folder / INDEX if listed else self.paths[0] if len(self.paths) == 1 else folder
        )
        for path in self.paths:
            file = self._file(path)
            for key in file.keys():  # noqa: SIM118
                if listed.get(key, path) != path:
                    continue
                if key in self.entries:
                    raise ValueError(
                        f"{path}: {key}: expected once, but {self.entries[key].path} has it too"
                    )
                self.entries[key] = Entry(path, file.get_slice(key).get_dtype())
        for key, path in listed.items():
            if key not in self.entries:
                raise ValueError(f"{path}: {key}: expected here as {INDEX} says, but it is missing")

    def read(self, key: str) -> Tensor:
        """The tensor may be mapped from its file."""
        tensor: Tensor = self._file(self.entries[key].path).get_tensor(key)
        return tensor

    def _file(self, path: Path) -> Any:
        if self._open is None or self._open[0] != path:
            if not path.is_file():
                raise FileNotFoundError(f"{path}: expected this file, but there is none")
            try:
                self._open = path, safe_open(path, "pt")
            except SafetensorError as error:
                raise ValueError(f"{path}: expected a whole safetensors file: {error}") from None
        return self._open[1]


def _listed_in(folder: Path) -> dict[str, Path]:
    # As transformers does, as saving one file over several leaves their index behind.
    if (folder / "model.safetensors").exists() or not (folder / INDEX).exists():
        return {}
    names = read_json(folder / INDEX).get("weight_map")
    if not isinstance(names, dict) or not names:
        raise ValueError(
            f"{folder / INDEX}: weight_map: expected each tensor's file, got {names!r}"
        )
    for key, name in names.items():
        if (
            not isinstance(name, str)
            or Path(name).name != name
            or not name.endswith(".safetensors")
        ):
            raise ValueError(
                f"{folder / INDEX}: {key}: expected a safetensors file in this folder, got {name!r}"
            )
    return {key: folder / name for key, name in names.items()}


def _unlisted_in(folder: Path) -> list[Path]:
    paths = sorted(folder.glob("model.safetensors")) or sorted(folder.glob("*.safetensors"))
    if not paths:
        raise FileNotFoundError(
            f"{folder}: expected safetensors files, as no other kind is read, but there are none"
        )
    return paths
