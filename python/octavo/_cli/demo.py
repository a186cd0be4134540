"""Quantise and multiply a layer, and show its error and speed."""

import argparse
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
from rich.progress import track
from rich.table import Table
from safetensors import SafetensorError, safe_open
from torch import Tensor
from torch.nn.functional import linear as torch_linear

import octavo
from octavo._bench.operands import rotation
from octavo._bench.timing import race
from octavo._cli import common
from octavo._operands import AnyWeight, InputFormat

HIDDEN_SIZE = 4096  # Llama-3-8B's.
FLOAT_TYPES = ("BF16", "F16", "F32")
FORMATS: dict[str, tuple[Callable[[Tensor], AnyWeight], InputFormat | None]] = {
    "fp8": (partial(octavo.quantize, block=(128, 128)), None),
    "fp8-channel": (partial(octavo.quantize_weight, format="fp8"), None),
    "fp8-weight-only": (partial(octavo.quantize_weight, format="fp8"), "none"),
    "int8": (partial(octavo.quantize_weight, format="int8"), None),
    "int8-weight-only": (partial(octavo.quantize_weight, format="int8"), "none"),
    "w4a8": (octavo.quantize_int4, None),
    "int4": (partial(octavo.quantize_weight, format="int4"), None),
    "mxfp4": (partial(octavo.quantize_weight, format="mxfp4"), None),
    "nvfp4": (partial(octavo.quantize_weight, format="nvfp4"), None),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--weights",
        type=Path,
        metavar="FILE.safetensors",
        help="use this checkpoint's bf16, fp16 and fp32 matrices instead of a random one",
    )
    parser.add_argument(
        "--tokens", type=common.positive, nargs="+", metavar="M", help="rows of activations"
    )
    parser.add_argument(
        "--formats", nargs="+", choices=FORMATS, default=list(FORMATS), help="default: all"
    )


def run(args: argparse.Namespace) -> None:
    device = common.best_device()
    torch.manual_seed(0)
    if args.weights:
        names = _matrix_names(args.weights)
        matrices = _read_matrices(args.weights, names)
    else:
        names = ["random"]
        matrices = iter([torch.randn(HIDDEN_SIZE, HIDDEN_SIZE) * 0.02])
    many = device.type == "cuda" and not args.weights
    token_counts = args.tokens or ([1, 16, 256, 4096] if many else [16])

    table = Table(
        "weights", "format", "inputs", box=None, title=common.describe(device), title_justify="left"
    )
    for column in ("M x N x K", "error", "Octavo µs", "bf16 µs", "speed-up"):
        table.add_column(column, justify="right", no_wrap=True)
    table.add_column("kernel")
    output = common.console()
    for name in track(names, "Multiplying", transient=True, disable=not output.is_terminal):
        weight = next(matrices).to(device)
        for form in args.formats:
            quantize, input_format = FORMATS[form]
            quantized = quantize(weight)
            for tokens in token_counts:
                table.add_row(name, form, *_measure(weight, quantized, input_format, tokens))
    output.print(table)
    output.print(
        "error: the norm of the difference from the unquantised product, over that product's "
        "norm.\nOctavo: octavo.linear, with the time to quantise any inputs. bf16: PyTorch."
    )


def _matrix_names(path: Path) -> list[str]:
    if not path.is_file():
        raise FileNotFoundError(f"{path}: expected a safetensors file, but there is none")
    try:
        with safe_open(path, "pt") as file:
            slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
            names = [
                name
                for name, tensor in slices.items()
                if len(tensor.get_shape()) == 2
                and min(tensor.get_shape()) > 1
                and tensor.get_dtype() in FLOAT_TYPES
                and not name.endswith(("_scale", "_scale_inv"))
            ]
    except SafetensorError as error:
        raise ValueError(f"{path}: not a whole safetensors file ({error})") from error
    if not names:
        raise ValueError(f"{path}: holds no unquantised bf16, fp16 or fp32 matrix")
    return names


def _read_matrices(path: Path, names: list[str]) -> Iterator[Tensor]:
    with safe_open(path, "pt") as file:
        for name in names:
            yield file.get_tensor(name)


def _measure(
    weight: Tensor, quantized: AnyWeight, input_format: InputFormat | None, tokens: int
) -> list[str]:
    n, k = weight.shape
    x = torch.randn(tokens, k, dtype=torch.bfloat16, device=weight.device)
    exact = torch_linear(x.float(), weight.float())
    linear = partial(octavo.linear, x, input_format=input_format)
    difference = (linear(quantized).float() - exact).norm()
    error = difference / exact.norm().clamp_min(torch.finfo(torch.float32).tiny)

    unquantized = rotation(weight.bfloat16())
    torch_linear(x, unquantized[0])  # cuBLAS cannot start up during graph capture.
    contenders = {
        "octavo": [partial(linear, each) for each in rotation(quantized)],
        "bf16": [partial(torch_linear, x, each) for each in unquantized],
    }
    times = race(contenders, weight.device, rounds=5 if weight.is_cuda else 1)
    plan = octavo.explain_matmul(x, quantized, input_format=input_format)
    return [
        plan.partition("inputs=")[2].split()[0],
        f"{tokens} x {n} x {k}",
        f"{error:.2%}",
        f"{times['octavo']:,.1f}",
        f"{times['bf16']:,.1f}",
        f"{times['bf16'] / times['octavo']:.2f}",
        " ".join(re.sub(r"(weights|inputs)=\S+", "", plan).split()[:3]),
    ]
