"""Quantise a model's checkpoint, one file at a time."""

import argparse
import contextlib
import signal
import sys
from collections.abc import Iterator
from pathlib import Path

from rich.progress import Progress

from octavo._cli import common
from octavo._models.checkpoint import Checkpoint, transformers
from octavo._models.recipe import FORMATS
from octavo._models.staging import check_apart, check_permitted, staged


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
    common.add_input_format(
        parser, "none for int4, mxfp4 and nvfp4, and else the weights' 8-bit type"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace a checkpoint at OUT")


def run(args: argparse.Namespace) -> None:
    check_apart(args.out, Path(args.model))  # Before a long download.
    check_permitted(args.out.expanduser(), args.overwrite)
    checkpoint = Checkpoint(args.model, is_whole=True)
    from octavo._models import write  # It needs transformers.

    transformers().logging.disable_progress_bar()
    job = write.Quantization(checkpoint, args.format, args.skip, args.block, args.input_format)
    output = common.console()
    done: list[str] = []
    errors: dict[str, float] = {}
    with (
        _exiting_on_signals(),
        staged(args.out, checkpoint.folder, args.overwrite) as folder,
        Progress(console=output, transient=True, disable=not output.is_terminal) as progress,
    ):
        task = progress.add_task("Quantising", total=job.count)

        def report(key: str, error: float | None) -> None:
            done.append(key)
            progress.advance(task)
            if error is not None:
                errors[key] = error
                output.print(f"[{len(done)}/{job.count}] {error:6.2%} {key}")

        job.write(folder, common.best_device(), report)
        progress.add_task("Checking the result", total=None)
        write.check(folder)

    worst = max(errors, key=errors.__getitem__)
    blocks = " in {} x {} blocks".format(*job.recipe.block) if args.format == "fp8" else ""
    size = sum(path.stat().st_size for path in args.out.expanduser().glob("*.safetensors"))
    mean = sum(errors.values()) / len(errors)
    output.print(f"Quantised {len(errors)} weights to {args.format}{blocks}")
    output.print(f"Relative error: mean {mean:.2%}, worst {errors[worst]:.2%} in {worst}")
    output.print(f"Wrote {size / 1e6:,.0f} MB to {args.out}")


@contextlib.contextmanager
def _exiting_on_signals() -> Iterator[None]:
    """By default these end the process with no chance to clean up. Ignored ones stay ignored."""
    caught = [x for x in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(x) == signal.SIG_DFL]
    for each in caught:
        signal.signal(each, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        for each in caught:
            signal.signal(each, signal.SIG_DFL)
