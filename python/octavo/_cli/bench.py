"""Check and time Octavo beside the peers that are installed."""

import argparse
import importlib.util
import json
from datetime import date
from pathlib import Path

import torch
from rich.progress import track

import octavo
from octavo._bench import contenders, report
from octavo._bench.cases import (
    CPU_SETS,
    GPU_SETS,
    RECORDED_DEVICE,
    SETS,
    Case,
    DenseCase,
    load_cases,
)
from octavo._bench.measure import measure, measure_host_times
from octavo._bench.result import Result
from octavo._cli import common


def add_arguments(parser: argparse.ArgumentParser) -> None:
    cases = parser.add_mutually_exclusive_group()
    cases.add_argument("--sets", nargs="+", choices=SETS, help="default: all for the best device")
    cases.add_argument(
        "--shape",
        type=common.positive,
        nargs=3,
        action="append",
        metavar=("M", "N", "K"),
        help="time this matmul instead; may be repeated",
    )
    parser.add_argument(
        "--peers", nargs="*", choices=contenders.MODULES, help="default: all that are installed"
    )
    parser.add_argument(
        "--output",
        type=Path,
        default=Path("octavo-bench"),
        metavar="FOLDER",
        help="where to write results.json and results.svg (default: %(default)s)",
    )


def run(args: argparse.Namespace) -> None:
    device = _choose_device(args.sets or [])
    if args.shape:
        cases: list[Case] = [DenseCase("custom", *shape) for shape in args.shape]
    else:
        sets = args.sets or (GPU_SETS if device.type == "cuda" else CPU_SETS)
        cases = [case for case in load_cases() if case.set in sets]
    peers = _choose_peers(args.peers, device)
    args.output.mkdir(parents=True, exist_ok=True)

    output = common.console()
    output.print(f"{common.describe(device)}; peers: {', '.join(peers) or 'built in'}")
    torch.manual_seed(0)
    use_recorded = common.device_name(device) == RECORDED_DEVICE
    results: list[Result] = []
    for case in track(cases, "Timing", transient=True, disable=not output.is_terminal):
        results.append(measure(case, peers, device, use_recorded))
        if not output.is_terminal:
            print(f"[{len(results)}/{len(cases)}] {case.set} {case.label}", flush=True)
    host_times = measure_host_times(device) if device.type == "cuda" else {}

    record = {
        "date": date.today().isoformat(),
        "device": common.device_name(device),
        "octavo": octavo.__version__,
        "torch": torch.__version__,
        "host_us": host_times,
        **report.as_record(results),
    }
    (args.output / "results.json").write_text(json.dumps(record, indent=1) + "\n")
    report.show(results, host_times, output)
    if importlib.util.find_spec("matplotlib"):
        from octavo._bench.plot import plot

        plot(results, common.device_name(device), args.output / "results.svg")
    else:
        output.print("For a plot, install matplotlib.")
    output.print(f"Results are in {args.output}")


def _choose_device(sets: list[str]) -> torch.device:
    for_gpu = [name for name in sets if name in GPU_SETS]
    if sets and not for_gpu:
        return torch.device("cpu")
    if len(for_gpu) < len(sets):
        raise RuntimeError("--sets: the sets for the CPU need a run of their own")
    device = common.best_device()
    if for_gpu and device.type != "cuda":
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
