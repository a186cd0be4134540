"""Times vLLM's steps with and without Octavo, on models of real size with random weights.

Each start adds a line to the results. The table and the plot are of all the lines, so another back
end can be added later, and `--starts 0` needs neither vLLM nor a GPU.
"""

import argparse
import itertools
import json
import multiprocessing
import os
import re
import statistics
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from serving_models import MODELS

CACHES = (
    "VLLM_CACHE_ROOT", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "DG_JIT_CACHE_DIR",
    "HUMMING_CACHE_DIR", "FLASHINFER_WORKSPACE_BASE", "CUDA_CACHE_PATH",
)  # fmt: skip

Row = dict[str, Any]


@dataclass(frozen=True)
class Medians:
    starts: int
    step_us: dict[str, float]
    start_s: float
    weight_bytes: float

    @staticmethod
    def of(rows: Sequence[Row]) -> "Medians":
        steps = [row["step_us"] for row in rows]
        return Medians(
            len(rows),
            {name: statistics.median(each[name] for each in steps) for name in steps[0]},
            statistics.median(row["start_s"] for row in rows),
            statistics.median(row["weight_bytes"] for row in rows),
        )


def medians(rows: Sequence[Row]) -> dict[str, dict[str, Medians]]:
    """By model, and then by side."""
    if len(devices := {row["device"] for row in rows}) > 1:
        raise ValueError(f"the results are from several devices: {', '.join(sorted(devices))}")
    found: dict[str, dict[str, list[Row]]] = {model: {} for model in MODELS}
    for row in rows:
        found[row["model"]].setdefault(row["side"], []).append(row)
    return {
        MODELS[model][0]: {side: Medians.of(starts) for side, starts in sides.items()}
        for model, sides in found.items()
        if sides
    }


def gains(sides: dict[str, Medians]) -> dict[str, float]:
    """For each step, the time of whichever other side is fastest at it, over Octavo's."""
    others = [each.step_us for side, each in sides.items() if side != "octavo"]
    if not others or "octavo" not in sides:
        return {}
    ours = sides["octavo"].step_us
    return {name: min(each[name] for each in others) / us for name, us in ours.items()}


def table(rows: Sequence[Row]) -> str:
    steps = list(rows[0]["step_us"])
    titles = (f"{name.capitalize()} (ms)" for name in steps)
    lines = [["Model", "Side", "Starts", *titles, "Start (s)", "Weights (GiB)"]]
    lines.append(["---"] * len(lines[0]))
    for model, sides in medians(rows).items():
        for side, each in sides.items():
            times = (f"{each.step_us[name] / 1e3:.2f}" for name in steps)
            costs = f"{each.start_s:.0f}", f"{each.weight_bytes / 2**30:.2f}"
            lines.append([model, side, str(each.starts), *times, *costs])
        if ratios := gains(sides):
            lines.append([model, "gain", "", *(f"{ratios[name]:.2f}x" for name in steps), "", ""])
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def plot(rows: Sequence[Row], path: Path) -> None:
    from matplotlib import rc_context  # A machine that only measures may lack it.
    from matplotlib.figure import Figure

    steps = list(rows[0]["step_us"])
    models = {model: ratios for model, sides in medians(rows).items() if (ratios := gains(sides))}
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    figure.suptitle(f"vLLM {rows[0]['versions']['vllm']} on {rows[0]['device']}")
    panel, width = figure.subplots(), 0.8 / len(steps)
    for number, name in enumerate(steps):
        places = [i - 0.4 + (number + 0.5) * width for i in range(len(models))]
        bars = panel.bar(places, [ratios[name] for ratios in models.values()], width, label=name)
        panel.bar_label(bars, fmt="%.2f", label_type="center", color="white")
    panel.axhline(1, color="black", linewidth=0.8)
    panel.set_xticks(range(len(models)), [model.replace(", ", "\n") for model in models])
    panel.set(ylabel="step time without Octavo / with it", ymargin=0.1)
    panel.legend(loc="center left", bbox_to_anchor=(1, 0.5))
    with rc_context({"svg.fonttype": "none"}):  # Text as text is far smaller than as outlines.
        figure.savefig(path)


def record(model: str, side: str, with_profiles: bool, caches: str, results: Path) -> None:
    """The body of a start's process. Its caches are empty, so every start is a cold one."""
    os.environ.update({name: f"{caches}/{name}" for name in CACHES})
    from serving_start import Start  # vLLM reads some of those as it is imported.

    start = Start(model, side)
    row = start.facts | {"step_us": start.step_us()}
    if with_profiles:  # Last, as the profiler leaves launches slower.
        row["profiles"] = start.profiles()
    with results.open("a") as file:
        print(json.dumps(row), file=file)


def checked_side(text: str) -> str:
    if not re.fullmatch(r"octavo|stock|(linear|moe)=\w+(,(linear|moe)=\w+)?", text):
        raise argparse.ArgumentTypeError(f"expected octavo, stock or back ends, got {text}")
    return text


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="a file of JSON lines")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument(
        "--sides", nargs="+", type=checked_side, default=["stock", "octavo"],
        help="octavo, stock, or vLLM's back ends, such as moe=marlin or linear=marlin,moe=triton",
    )  # fmt: skip
    parser.add_argument("--starts", type=int, default=3, help="of each model on each side")
    parser.add_argument("--profile", action="store_true", help="record each GPU kernel's time")
    parser.add_argument("--plot", type=Path, help="an SVG file to draw")
    args = parser.parse_args(arguments)

    args.results.touch()  # A bad path should not cost a start.
    failures = 0
    # The sides take turns, so that a machine that drifts favours none.
    for _, model, side in itertools.product(range(args.starts), args.models, args.sides):
        with tempfile.TemporaryDirectory() as caches:
            task = model, side, args.profile, caches, args.results
            process = multiprocessing.get_context("spawn").Process(target=record, args=task)
            process.start()
            process.join()
        if process.exitcode:
            print(f"FAILED: {model} on the side {side}", file=sys.stderr)
            failures += 1
    if not (rows := [json.loads(line) for line in args.results.read_text().splitlines()]):
        print(f"{args.results} has no results", file=sys.stderr)
        return 1
    print(table(rows))
    if args.plot:
        plot(rows, args.plot)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
