"""What the commands share."""

import argparse
import shutil
import sys

import torch
from rich.console import Console

from octavo import _devices, _native
from octavo._operands import INPUT_FORMATS


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive integer, got {text!r}")
    return int(text)


def add_input_format(parser: argparse.ArgumentParser, default: str) -> None:
    parser.add_argument(
        "--input-format",
        choices=INPUT_FORMATS,
        help=f"what activations may be quantised to (default: {default})",
    )


def console() -> Console:
    # In a pipe, a table is better wide than wrapped.
    width = shutil.get_terminal_size().columns if sys.stdout.isatty() else 160
    return Console(width=width, highlight=False, markup=False)


def best_device() -> torch.device:
    """Also makes it the current one."""
    device = _devices.best_device()
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return device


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
