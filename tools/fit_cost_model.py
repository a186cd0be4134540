"""Fits an architecture's costs to the times that sweep_plans.py measured on an H100.

Build the planner's side first, with `cmake --build build/python --target octavo_costs`. The fit
starts from the values in src/plan/ARCH/cost_model.hpp, and with --write it replaces them.
"""

import argparse
import csv
import ctypes
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import least_squares, minimize

ROOT = Path(__file__).parents[1]
FIELD = re.compile(r"double (\w+) = ([\d.]+);")
PROBLEM = ("weights", "inputs", "m", "n", "k", "block_rows", "block_cols", "has_zeros")

# What is physically plausible. A fit that ends on a bound has found a gap in the model.
BOUNDS = {
    "launch_microseconds": (0.5, 3),
    "blocking_microseconds": (0, 1.5),
    "warp_microseconds": (0, 0.5),
    "wave_microseconds": (0, 5),
    "cluster_microseconds": (0, 1.5),
    "schedule_microseconds": (0, 1),
    "trip_microseconds": (0.3, 1.5),
    "memory_efficiency": (0.7, 0.94),
    "reread_share": (0, 1),
    "port_share": (0, 1),
    "idle_share": (0, 1),
    "stalled_share": (0, 2),
    "queued_share": (0, 1),
    "in_step_share": (0, 1),
    "l2_bytes_per_cycle": (16, 64),
    "peer_bytes_per_cycle": (8, 64),
    "mma_cycles": (4, 10),
    "instruction_cycles": (1, 3),
    "round_instructions": (20, 300),
    "step_cycles": (50, 400),
    "late_cycles": (0, 1500),
    "tile_cycles": (100, 3000),
    "result_cycles": (2, 40),
    "store_cycles": (2, 60),
}
TIE = 0.015  # Plans that are predicted to be this close count as nearly equal choices.
ERROR_WEIGHT = 0.7  # Times matter as well as ranks, since `linear` compares types of input by them.

Floats = NDArray[np.float64]


class Sweep:
    """The measured plans that the planner still offers."""

    def __init__(self, library: Path, paths: Sequence[Path], architecture: str) -> None:
        self._library = ctypes.CDLL(str(library))
        self._library.add_plan.restype = ctypes.c_bool
        rows = [row for row in _timed_rows(paths, architecture) if self._add(row)]
        if not rows:
            raise SystemExit(f"no row of the files is a plan that {architecture} offers")
        names = [" ".join(row[column] for column in PROBLEM) for row in rows]
        self.problem = np.unique(names, return_inverse=True)[1]
        self.measured = np.array([float(row["measured_us"]) for row in rows])
        self.loss = np.log(self.measured / self._least(self.measured))
        # Plans that are far from the best need only be seen to be so.
        self.weight = self._shares(np.exp(-4 * self.loss)) / (self.problem.max() + 1)

    def _add(self, row: dict[str, str]) -> bool:
        sizes = (int(row[column]) for column in PROBLEM[2:])
        return bool(self._library.add_plan(row["description"].encode(), *sizes))

    def _least(self, values: Floats) -> Floats:
        least = np.full(self.problem.max() + 1, np.inf)
        np.minimum.at(least, self.problem, values)
        return least[self.problem]

    def _shares(self, values: Floats) -> Floats:
        return np.asarray(values / np.bincount(self.problem, values)[self.problem])

    def predict(self, costs: Floats) -> Floats:
        times = np.empty_like(self.measured)
        self._library.predict(np.ascontiguousarray(costs).ctypes, times.ctypes)
        return times

    def errors(self, costs: Floats) -> Floats:
        return np.asarray(np.sqrt(self.weight) * np.log(self.predict(costs) / self.measured))

    def objective(self, costs: Floats) -> float:
        """A smooth form of the time lost by choosing as predicted, with large losses stressed."""
        times = self.predict(costs)
        chance = self._shares((self._least(times) / times) ** (1 / TIE))
        lost = np.bincount(self.problem, chance * (self.loss + 3 * self.loss**2)).mean()
        return float(lost + ERROR_WEIGHT * np.sum(self.errors(costs) ** 2))

    def summary(self, costs: Floats) -> str:
        times = self.predict(costs)
        chosen = np.flatnonzero(times == self._least(times))
        lost = self.loss[chosen[np.unique(self.problem[chosen], return_index=True)[1]]]
        return (
            f"chosen over best {np.exp(lost.mean()):.3f}, at worst {np.exp(lost.max()):.2f}, in "
            f"{len(lost)} problems; times are off by {np.linalg.norm(self.errors(costs)):.1%}"
        )


def _timed_rows(paths: Sequence[Path], architecture: str) -> Iterator[dict[str, str]]:
    """Those that agreed with the other plans, and whose time includes no quantiser."""
    for path in paths:
        with path.open(newline="") as file:
            for row in csv.DictReader(file):
                quantizes = row["call"] == "linear" and row["inputs"] in ("fp8", "int8")
                is_ours = row["description"].startswith(architecture)
                if is_ours and row["agrees"] == "1" and not quantizes:
                    yield row


def fit(sweep: Sweep, start: dict[str, float]) -> Floats:
    """Least squares finds the neighbourhood, in which the choices are then improved."""
    low, high = np.array([BOUNDS[name] for name in start]).T

    def costs(unit: Floats) -> Floats:
        return np.asarray(low + unit * (high - low))

    def errors(unit: Floats) -> Floats:
        return sweep.errors(costs(unit))

    def percent_lost(unit: Floats) -> float:
        return 100 * sweep.objective(costs(unit))

    unit = ((np.array([*start.values()]) - low) / (high - low)).clip(0, 1)
    unit = least_squares(errors, unit, bounds=(0, 1)).x
    return costs(minimize(percent_lost, unit, bounds=[(0, 1)] * len(start)).x)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("architecture", choices=("sm80", "sm90"))
    add("sweeps", type=Path, nargs="+", metavar="CSV")
    add("--library", type=Path, default=ROOT / "build/python/liboctavo_costs.so")
    add("--write", action="store_true", help="put the fitted values in the header")
    args = parser.parse_args()

    header = ROOT / "src/plan" / args.architecture / "cost_model.hpp"
    start = {name: float(value) for name, value in FIELD.findall(header.read_text())}
    sweep = Sweep(args.library, args.sweeps, args.architecture)
    print("Before:", sweep.summary(np.array([*start.values()])))
    fitted = dict(zip(start, (float(f"{each:.3g}") for each in fit(sweep, start)), strict=True))
    print("After: ", sweep.summary(np.array([*fitted.values()])))
    for name, value in fitted.items():
        print(f"  {name} = {value:g}{' (on a bound)' if value in BOUNDS[name] else ''}")
    if args.write:
        text = FIELD.sub(
            lambda field: f"double {field[1]} = {fitted[field[1]]:g};", header.read_text()
        )
        header.write_text(text)


if __name__ == "__main__":
    main()
