"""Quantise a model's checkpoint, one file at a time."""

import argparse
from pathlib import Path

from rich.progress import Progress

from octavo._cli import common
from octavo._models.checkpoint import Checkpoint
from octavo._models.recipe import FORMATS
from octavo._models.staging import check_replaceable, staged
from octavo._models.write import Quantization


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a folder, or a name on the hub")
    parser.add_argument("out", metavar="OUT", type=Path, help="the folder to make")
    parser.add_argument("--format", choices=FORMATS, default="fp8", help="default: %(default)s")
    parser.add_argument(
        "--skip",
        nargs="+",
        default=[],
        metavar="NAME",
        help="modules to leave unquantised, such as self_attn or layers.0",
    )
    parser.add_argument(
        "--block",
        type=common.positive,
        help="the side of FP8's blocks (default: 128, or 64 or 32 where that divides evenly)",
    )
    common.add_input_format(parser, "the 8-bit type that goes with the weights")
    parser.add_argument("--overwrite", action="store_true", help="replace a checkpoint at OUT")


def run(args: argparse.Namespace) -> None:
    check_replaceable(args.out, Path(args.model), args.overwrite)  # Before a long download.
    checkpoint = Checkpoint(args.model)
    job = Quantization(checkpoint, args.format, args.skip, args.block, args.input_format)
    output = common.console()
    count = len(checkpoint.files.entries)
    done: list[str] = []
    errors: dict[str, float] = {}
    with (
        staged(args.out, checkpoint.folder, args.overwrite) as folder,
        Progress(console=output, transient=True, disable=not output.is_terminal) as progress,
    ):
        task = progress.add_task("Quantising", total=count)

        def report(key: str, error: float | None) -> None:
            done.append(key)
            progress.advance(task)
            if error is not None:
                errors[key] = error
                output.print(f"[{len(done)}/{count}] {error:6.2%} {key}")

        job.write(folder, common.best_device(), report)

    worst = max(errors, key=errors.__getitem__)
    side = job.recipe.block
    blocks = f" in {side} x {side} blocks" if side else ""
    size = sum(path.stat().st_size for path in args.out.expanduser().glob("*.safetensors"))
    mean = sum(errors.values()) / len(errors)
    output.print(f"Quantised {len(errors)} weights to {args.format}{blocks}")
    output.print(f"Relative error: mean {mean:.2%}, worst {errors[worst]:.2%} in {worst}")
    output.print(f"Wrote {size / 1e6:,.0f} MB to {args.out}")
