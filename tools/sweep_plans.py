"""Times the candidate plans of many problems, as data for the cost model's fit.

The problems are published models' layers at random row counts, and never the benchmark's own. With
quantised inputs the call is `matmul`, or with --linear it is `linear`, whose time includes the
quantiser's. With bf16 inputs it is always `linear`.

The exit status is 1 if a plan failed, or if its result differed from the first plan's.
"""

import argparse
import csv
import itertools
import math
import os
import random
import re
import statistics
import sys
import time
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from octavo._bench.cases import OPERATIONS_PER_MICROSECOND
from octavo._bench.operands import quantized_inputs, random_weights
from octavo._bench.schemes import SCHEMES
from octavo._bench.sets import benchmark_layers
from octavo._bench.shapes import BANDS, draw_rows, model_layers
from octavo._bench.timing import LEAST_CALLS, take_turns, timer_for
from octavo._cli import common
from octavo._plans import Plan, all_plans

# The time that each band of row counts gets. Large products come last, as they lower the clock.
TIME_SHARES = {"decode": 0.35, "mid": 0.4, "prefill": 0.25}
MOST_OPERATIONS = 4e11  # Larger products take long to time and teach nothing new.
GRAPH_MICROSECONDS = 500  # A graph with this much arithmetic needs no more calls.
ROUNDS = 3
# Of a row's largest value. Plans sum in different orders, which can move a result by a bf16 step.
TOLERANCE = 2**-6


class Problem(NamedTuple):
    scheme: str
    m: int
    n: int
    k: int

    def __str__(self) -> str:
        return f"{self.scheme} {self.m}x{self.n}x{self.k}"


class Row(NamedTuple):
    """A line of the CSV file."""

    weights: str
    inputs: str  # The type that is multiplied.
    m: int
    n: int
    k: int
    block_rows: int
    block_cols: int
    has_zeros: int
    plan: int
    description: str
    predicted_us: float
    measured_us: float  # NaN if the plan could not run.
    call: str
    chosen: int
    agrees: int


def drawn_problems(schemes: Sequence[str], band: str, seed: int) -> Iterator[Problem]:
    """Without end. The schemes take turns, so a sweep of any length is spread over them."""
    source = random.Random(f"{band} {seed}")
    layers = sorted(set(model_layers()) - benchmark_layers())
    for scheme in itertools.cycle(schemes):
        # Engines pad their batches to round sizes, which fill tiles exactly.
        rows = sorted({draw_rows(band, source), 2 ** (draw_rows(band, source) - 1).bit_length()})
        n, k = source.choice([(n, k) for n, k in layers if 2 * rows[-1] * n * k <= MOST_OPERATIONS])
        yield from (Problem(scheme, m, n, k) for m in rows)


def problems_of(args: argparse.Namespace) -> Iterator[Problem]:
    """The time that the caller spends on each problem counts towards the limit."""
    deadline = time.monotonic()
    parts: list[tuple[float, Iterator[Problem]]]
    if args.shape:
        parts = [(1, (Problem(name, *shape) for name in args.formats for shape in args.shape))]
    else:
        bands = [band for band in BANDS if band in args.bands]
        parts = [
            (TIME_SHARES[band], drawn_problems(args.formats, band, args.seed)) for band in bands
        ]
    for share, problems in parts:
        deadline += args.seconds * share / sum(each for each, _ in parts)
        for problem in problems:
            yield problem
            if time.monotonic() > deadline:
                break


def sweep(problem: Problem, device: torch.device, linear: bool, within: float) -> list[Row]:
    scheme, (_, m, n, k) = SCHEMES[problem.scheme], problem
    linear = linear or scheme.inputs == "none"
    weights = random_weights(scheme, n, k, device)
    x = torch.randn(m, k, dtype=torch.bfloat16, device=device)
    a, input_format = (x, scheme.inputs) if linear else (quantized_inputs(x, scheme), None)
    plans = all_plans(a, weights[0], input_format=input_format)
    if scheme.inputs != "none":  # `linear` may also leave such inputs as they are.
        plans = [plan for plan in plans if f"inputs={scheme.inputs}" in plan.description] or plans
    chosen = min(plans, key=lambda plan: plan.microseconds)
    plans = [plan for plan in plans if plan.microseconds <= within * chosen.microseconds] or plans

    out = x.new_empty(m, n)
    agreement = _compare(problem, plans, a, weights[0], out)
    # Where arithmetic takes this long, it does not matter that a few copies stay in the cache.
    most_calls = max(2, int(GRAPH_MICROSECONDS * OPERATIONS_PER_MICROSECOND / (2 * m * n * k)))
    timers = {
        plan: timer_for(
            [partial(plan.run, a, b, out) for b in weights[:most_calls]],
            device,
            min(LEAST_CALLS, most_calls),
        )
        for plan in agreement
    }
    times = take_turns(timers, ROUNDS)
    return [
        Row(
            scheme.weights,
            re.findall(r"inputs=(\w+)", plan.description)[0],
            m,
            n,
            k,
            *scheme.block(k),
            int(scheme.has_zeros),
            plan.index,
            plan.description,
            round(plan.microseconds, 3),
            round(times.get(plan, math.nan), 3),
            call="linear" if linear else "matmul",
            chosen=int(plan == chosen),
            agrees=int(agreement.get(plan, False)),
        )
        for plan in plans
    ]


def _compare(
    problem: Problem, plans: Sequence[Plan], a: object, b: object, out: Tensor
) -> dict[Plan, bool]:
    """For each plan that runs, whether its result is close to that of the first."""
    agreement: dict[Plan, bool] = {}
    first = allowed = None
    for plan in plans:
        try:
            plan.run(a, b, out.fill_(math.nan))  # What a plan leaves unwritten stays NaN.
            if first is None or allowed is None:
                first, allowed = out.clone(), TOLERANCE * out.abs().amax(1)
            agreement[plan] = bool((out.sub_(first).abs_().amax(1) <= allowed).all())
            fault = None if agreement[plan] else "DISAGREES"
        except RuntimeError as error:
            fault = f"FAILED ({str(error).splitlines()[0]})"
        if fault:
            print(f"{fault}: {problem}, plan {plan.index}: {plan.description}", flush=True)
            out.zero_().cpu()  # This ends the sweep if the fault has broken the CUDA context.
    return agreement


def show(problem: Problem, rows: Sequence[Row], top: int) -> float | None:
    """Prints the chosen plan beside the best ones, and returns its time over the best time."""
    ranked = sorted((row for row in rows if row.agrees), key=lambda row: row.measured_us)
    chosen = next((row for row in ranked if row.chosen), None)
    if chosen is None:
        return None
    best = ranked[0]
    regret = chosen.measured_us / best.measured_us
    print(
        f"{problem}: chosen {chosen.measured_us:.2f} µs (plan {chosen.plan}, predicted "
        f"{chosen.predicted_us:.2f}), best {best.measured_us:.2f} (plan {best.plan} of "
        f"{len(rows)} timed), ratio {regret:.2f}",
        flush=True,
    )
    for row in ranked[:top]:
        mark = "*" if row.chosen else " "
        print(f" {mark}{row.measured_us:9.2f} {row.predicted_us:9.2f}  {row.description}")
    return regret


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("output", type=Path, help="a CSV file to append to")
    add("--seconds", type=float, default=60, help="the time limit (default: %(default)s)")
    add("--seed", type=int, default=0)
    add("--formats", nargs="+", choices=SCHEMES, default=list(SCHEMES), help="default: all")
    add("--bands", nargs="+", choices=BANDS, default=list(BANDS), help="default: all")
    add(
        "--shape",
        type=common.positive,
        nargs=3,
        action="append",
        metavar=("M", "N", "K"),
        help="time this shape and draw none; may be repeated",
    )
    add("--backend", choices=("sm90", "sm80", "cpu"), help="default: the device's best")
    add("--linear", action="store_true", help="time linear, which quantises the inputs")
    add(
        "--within",
        type=float,
        default=math.inf,
        metavar="FACTOR",
        help="time only the plans that are predicted within this factor of the best",
    )
    add("--top", type=int, default=0, metavar="COUNT", help="also print this many quickest plans")
    return parser.parse_args(argv)


def main(argv: Sequence[str] | None = None) -> int:
    args = parse(argv)
    if args.backend:
        os.environ["OCTAVO_BACKEND"] = args.backend
    device = torch.device("cpu") if args.backend == "cpu" else common.best_device()
    print(common.describe(device), flush=True)
    torch.manual_seed(args.seed)
    regrets: dict[str, list[float]] = {}
    plans = faults = 0
    with args.output.open("a", newline="") as output:
        writer = csv.writer(output, lineterminator="\n")
        if output.tell() == 0:
            writer.writerow(Row._fields)
        for problem in problems_of(args):
            rows = sweep(problem, device, args.linear, args.within)
            writer.writerows(rows)
            output.flush()
            plans, faults = plans + len(rows), faults + sum(not row.agrees for row in rows)
            if regret := show(problem, rows, args.top):
                regrets.setdefault(problem.scheme, []).append(regret)
    for name, each in regrets.items():
        mean, worst = statistics.geometric_mean(each), max(each)
        print(f"{name}: chosen over best {mean:.3f}, at worst {worst:.2f}, in {len(each)} problems")
    print(f"{plans} plans, of which {faults} failed or disagreed")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
