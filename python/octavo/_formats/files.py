"""A checkpoint's safetensors files. Every refusal names the file and the tensor."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from octavo._formats.heap import Heap
from octavo._formats.settings import read_json

INDEX = "model.safetensors.index.json"
CPU = torch.device("cpu")

_DTYPES = {
    "BOOL": torch.bool, "U8": torch.uint8, "U16": torch.uint16, "U32": torch.uint32,
    "U64": torch.uint64, "I8": torch.int8, "I16": torch.int16, "I32": torch.int32,
    "I64": torch.int64, "F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu, "BF16": torch.bfloat16, "F16": torch.float16,
    "F32": torch.float32, "F64": torch.float64, "C64": torch.complex64,
}  # fmt: skip


@dataclass(frozen=True)
class Entry:
    path: Path
    dtype: torch.dtype
    shape: tuple[int, ...]


class TensorFiles:
    """Reads each file's header once, so that tensors cost the same in any order."""

    def __init__(self, folder: Path) -> None:
        listed = _listed_in(folder)
        self.paths = sorted(set(listed.values())) or _unlisted_in(folder)
        self.name = folder / INDEX if listed else self.paths[0] if len(self.paths) == 1 else folder
        self.entries: dict[str, Entry] = {}
        self._heap = Heap()
        self._files = {path: _opened(path) for path in self.paths}
        for path, file in self._files.items():
            for key in file.keys():  # noqa: SIM118
                if listed.get(key, path) == path:
                    self._enter(path, key, file.get_slice(key))
        for key, path in listed.items():
            if key not in self.entries:
                raise ValueError(f"{path}: {key}: expected here as {INDEX} says, but it is missing")

    def refusal(self, key: str, expected: str) -> ValueError:
        path = self.entries[key].path if key in self.entries else self.name
        return ValueError(f"{path}: {key}: expected {expected}")

    def expect(
        self, key: str, dtypes: Sequence[torch.dtype] = (), shape: Sequence[int] | None = None
    ) -> Entry:
        if key not in self.entries:
            raise self.refusal(key, "this tensor, but it is missing")
        entry = self.entries[key]
        if dtypes and entry.dtype not in dtypes:
            names = " or ".join(str(each).removeprefix("torch.") for each in dtypes)
            raise self.refusal(key, f"{names}, got {entry.dtype}")
        if shape is not None and entry.shape != tuple(shape):
            raise self.refusal(key, f"shape {list(shape)}, got {list(entry.shape)}")
        return entry

    def expect_matrix(self, key: str, dtypes: Sequence[torch.dtype], most_axes: int = 3) -> Entry:
        """A matrix, or with 3 axes a stack of them."""
        entry = self.expect(key, dtypes)
        if not 2 <= len(entry.shape) <= most_axes:
            raise self.refusal(key, f"a matrix, got shape {list(entry.shape)}")
        return entry

    def read(self, key: str, device: torch.device = CPU) -> Tensor:
        path = self.expect(key).path
        try:
            tensor: Tensor = self._files[path].get_tensor(key)
        except SafetensorError as error:
            raise self.refusal(key, f"a tensor that can be read: {error}") from None
        self._heap.count(tensor.nbytes)
        return tensor.to(device)

    def read_expert(self, key: str, expert: int, device: torch.device) -> Tensor:
        """Only a mapped file gives a slice without reading the whole stack."""
        with safe_open(self.entries[key].path, "pt") as file:
            tensor: Tensor = file.get_slice(key)[expert]
            self._heap.count(tensor.nbytes)
            return tensor.to(device, copy=True)

    def _enter(self, path: Path, key: str, header: Any) -> None:
        if key in self.entries:
            raise self.refusal(key, f"once, but {path} has it too")
        if header.get_dtype() not in _DTYPES:
            raise ValueError(f"{path}: {key}: expected a usual type, got {header.get_dtype()}")
        self.entries[key] = Entry(path, _DTYPES[header.get_dtype()], tuple(header.get_shape()))


def _opened(path: Path) -> Any:
    if not path.is_file():
        raise FileNotFoundError(f"{path}: expected this file, but there is none")
    try:
        # A mapped file would stay in the process's memory beside the copies made from it.
        return safe_open(path, "pt", backend="pread")
    except SafetensorError as error:
        raise ValueError(f"{path}: expected a whole safetensors file: {error}") from None


def _listed_in(folder: Path) -> dict[str, Path]:
    single, index = folder / "model.safetensors", folder / INDEX
    if single.exists() and index.exists() and any(folder.glob("model-*-of-*.safetensors")):
        warnings.warn(f"{single} is read, and not the files that {INDEX} lists", stacklevel=1)
    # As transformers does, as saving one file over several leaves their index behind.
    if single.exists() or not index.exists():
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
