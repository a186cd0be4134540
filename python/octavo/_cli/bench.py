"""Check and time Octavo beside the peers that are installed."""

import argparse
import importlib.util
import json
from collections.abc import Sequence
from datetime import date
from pathlib import Path

import torch
from rich.console import Console
from rich.progress import track

import octavo
from octavo._bench import contenders, report
from octavo._bench.cases import RECORDED_DEVICE, Case, DenseCase, LinearCase
from octavo._bench.measure import compile_peers, measure, measure_host_times
from octavo._bench.result import Result
from octavo._bench.schemes import SCHEMES
from octavo._bench.sets import CPU_SETS, GPU_SETS, SETS, cases_of, drawn_cases, with_shapes
from octavo._cli import common

DRAWN_SETS = ("dense_decode", "dense_mid", "dense_prefill")  # Unless --sets names others.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--sets",
        nargs="+",
        choices=SETS,
        metavar="SET",
        help=f"default: all for the best device. The sets are {', '.join(SETS)}",
    )
    shapes = parser.add_mutually_exclusive_group()
    shapes.add_argument(
        "--shape",
        type=common.positive,
        nargs=3,
        action="append",
        metavar=("M", "N", "K"),
        help="time this shape instead, in block FP8 or as each of --sets would; may be repeated",
    )
    shapes.add_argument(
        "--draw",
        type=int,
        metavar="SEED",
        help="time other models' layers instead, at random row counts, in block FP8 or for --sets",
    )
    parser.add_argument(
        "--formats",
        nargs="+",
        choices=SCHEMES,
        metavar="FORMAT",
        help="time only the `linear` cases in these formats, such as int4_bf16 or mxfp4_fp8",
    )
    parser.add_argument(
        "--peers", nargs="*", choices=contenders.MODULES, help="default: all that are installed"
    )
    parser.add_argument(
        "--output",
        type=Path,
        default=Path("octavo-bench"),
        metavar="FOLDER",
        help="where to write results.json, results.svg and cases.jsonl (default: %(default)s)",
    )


def run(args: argparse.Namespace) -> None:
    sets = args.sets or (DRAWN_SETS if args.draw is not None else ())
    device = _choose_device(sets, needs_gpu=not args.shape)
    cases = _choose_cases(args, sets or (GPU_SETS if device.type == "cuda" else CPU_SETS))
    cases = _in_formats(cases, args.formats) if args.formats else cases
    peers = _choose_peers(args.peers, device)
    args.output.mkdir(parents=True, exist_ok=True)

    output = common.console()
    output.print(f"{common.describe(device)}; peers: {', '.join(peers) or 'built in'}")
    compile_peers(cases, peers, device)
    results, errors = _measure_all(cases, peers, device, args.output / "cases.jsonl", output)
    host_times = measure_host_times(device) if device.type == "cuda" else {}

    record = {
        "date": date.today().isoformat(),
        "device": common.device_name(device),
        "octavo": octavo.__version__,
        "torch": torch.__version__,
        "seed": args.draw,
        "host_us": host_times,
        "errors": errors,
        **report.as_record(results),
    }
    (args.output / "results.json").write_text(json.dumps(record, indent=1) + "\n")
    report.show(results, host_times, output)
    if not importlib.util.find_spec("matplotlib"):
        output.print("For a plot, install matplotlib.")
    elif results:
        from octavo._bench.plot import plot

        plot(results, common.device_name(device), args.output / "results.svg")
    output.print(f"Results are in {args.output}")
    if errors:
        raise RuntimeError(f"{len(errors)} of {len(cases)} cases failed, first {errors[0]}")


def _measure_all(
    cases: Sequence[Case], peers: Sequence[str], device: torch.device, log: Path, output: Console
) -> tuple[list[Result], list[str]]:
    """The results, and why any case has none. Each goes to `log` at once, to outlast a crash."""
    torch.manual_seed(0)
    use_recorded = common.device_name(device) == RECORDED_DEVICE
    results: list[Result] = []
    errors: list[str] = []
    with log.open("w") as lines:
        for case in track(cases, "Timing", transient=True, disable=not output.is_terminal):
            try:
                results.append(result := measure(case, peers, device, use_recorded))
            except RuntimeError as error:
                errors.append(f"{case.set} {error}")
                print(f"FAILED {errors[-1]}", flush=True)
                if device.type == "cuda":
                    torch.cuda.synchronize()  # This ends the run if the context is broken.
                continue
            print(json.dumps(report.case_record(result)), file=lines, flush=True)
            if not output.is_terminal:
                done = len(results) + len(errors)
                print(f"[{done}/{len(cases)}] {case.set} {report.one_line(result)}", flush=True)
    return results, errors


def _choose_cases(args: argparse.Namespace, sets: Sequence[str]) -> list[Case]:
    if args.draw is not None:
        return drawn_cases(sets, args.draw)
    if args.shape and args.sets:
        return with_shapes(sets, args.shape)
    return [DenseCase("custom", *shape) for shape in args.shape] if args.shape else cases_of(sets)


def _in_formats(cases: Sequence[Case], formats: Sequence[str]) -> list[Case]:
    kept = [case for case in cases if isinstance(case, LinearCase) and case.scheme in formats]
    if not kept:
        raise RuntimeError(f"--formats: expected one that the sets have, got {', '.join(formats)}")
    return [*kept]


def _choose_device(sets: Sequence[str], needs_gpu: bool) -> torch.device:
    for_gpu = [name for name in sets if name in GPU_SETS]
    if sets and not for_gpu:
        return torch.device("cpu")
    if len(for_gpu) < len(sets):
        raise RuntimeError("--sets: the sets for the CPU need a run of their own")
    device = common.best_device()
    if for_gpu and needs_gpu and device.type != "cuda":
        raise RuntimeError(f"--sets: {for_gpu[0]} needs a GPU")
    return device


def _choose_peers(wanted: list[str] | None, device: torch.device) -> list[str]:
    available = contenders.installed_peers() if device.type == "cuda" else []
    for peer in wanted or []:
        if peer not in available:
            raise RuntimeError(f"--peers: {peer} needs a GPU and {contenders.MODULES[peer]}")
    return (
        [peer for peer in available if contenders.competes(peer, device)]
        if wanted is None
        else wanted
    )
