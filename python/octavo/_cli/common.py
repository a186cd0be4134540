"""What the commands share."""

import argparse
import shutil
import sys

import torch
from rich.console import Console

from octavo import _native

OLDEST_ARCHITECTURE = (8, 0)


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive integer, got {text!r}")
    return int(text)


def console() -> Console:
    # In a pipe, a table is better wide than wrapped.
    width = shutil.get_terminal_size().columns if sys.stdout.isatty() else 160
    return Console(width=width, highlight=False, markup=False)


def why_unusable(index: int) -> str | None:
    """What keeps Octavo off this GPU, if anything does."""
    if not _native.ops.has_cuda():
        return "this build of Octavo is CPU-only"
    if torch.cuda.get_device_capability(index) < OLDEST_ARCHITECTURE:
        return "Octavo needs sm80 or later"
    return None


def best_device() -> torch.device:
    gpus = range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
    usable = [index for index in gpus if why_unusable(index) is None]
    if not usable:
        return torch.device("cpu")
    index = max(usable, key=lambda gpu: torch.cuda.get_device_capability(gpu) == (9, 0))
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"


def native_index(device: torch.device) -> int:
    return device.index if device.type == "cuda" else -1


def describe(device: torch.device) -> str:
    backend = _native.ops.backend(native_index(device))
    text = f"{device_name(device)}, {backend} back end"
    if backend == "cpu":
        text += f" ({_native.ops.cpu_isa()}, {torch.get_num_threads()} threads)"
    return text
