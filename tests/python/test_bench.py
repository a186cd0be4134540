"""The benchmark and the plan sweep, on shapes so small that their times mean nothing."""

import csv
import itertools
import runpy
from dataclasses import replace
from pathlib import Path

import pytest

from octavo._bench.cases import benchmark_layers
from octavo._bench.schemes import SCHEMES
from octavo._bench.shapes import BANDS, model_layers
from octavo._plans import Plan, all_plans

SWEEP = Path(__file__).parents[2] / "tools" / "sweep_plans.py"


def sweep(path, *options):
    status = runpy.run_path(str(SWEEP))["main"]([str(path), *options])
    return status, list(csv.DictReader(path.read_text().splitlines()))


@pytest.mark.parametrize("options", [[], ["--linear"]])
def test_the_sweep_times_the_plans_of_every_scheme(tmp_path, options):
    status, rows = sweep(
        tmp_path / "plans.csv", "--shape", "3", "128", "256", "--within", "1", *options
    )
    assert status == 0
    assert all(float(row["measured_us"]) > 0 for row in rows)
    chosen = [row for row in rows if row["chosen"] == "1"]
    assert [(row["weights"], int(row["block_rows"]), int(row["block_cols"])) for row in chosen] == [
        (scheme.weights, *scheme.block(256)) for scheme in SCHEMES.values()
    ]
    for row, scheme in zip(chosen, SCHEMES.values(), strict=True):
        quantized = scheme.inputs != "none" and not options
        assert row["call"] == ("matmul" if quantized else "linear")
        assert row["inputs"] in ([scheme.inputs] if quantized else [scheme.inputs, "bf16"])


def test_the_sweep_flags_plans_that_are_wrong_and_goes_on(tmp_path, monkeypatch, capsys):
    class Faulty(Plan):
        def run(self, a, b, out):
            if "refused" in self.description:
                raise RuntimeError("no launch")
            if "idle" not in self.description:
                super().run(a, b, out)[-1, -1] += 1

    def with_faults(*arguments, **options):
        right = all_plans(*arguments, **options)[0]
        faulty = Faulty(**vars(right))
        faults = ("refused", "idle", "wrong")
        return [right, *(replace(faulty, description=f"{each} inputs=fp8") for each in faults)]

    monkeypatch.setattr("octavo._plans.all_plans", with_faults)
    options = ["--shape", "3", "128", "256", "--formats", "channel"]
    status, rows = sweep(tmp_path / "plans.csv", *options)
    assert (status, [row["agrees"] for row in rows]) == (1, ["1", "0", "0", "0"])
    assert rows[1]["measured_us"] == "nan"
    assert "FAILED (no launch): channel 3x128x256" in capsys.readouterr().out


@pytest.mark.parametrize("band", BANDS)
def test_the_sweep_draws_no_layer_of_the_benchmark(band):
    drawn = runpy.run_path(str(SWEEP))["drawn_problems"](["block", "int8"], band, seed=0)
    problems = list(itertools.islice(drawn, 1000))
    assert set(model_layers()) & benchmark_layers()
    assert not {(problem.n, problem.k) for problem in problems} & benchmark_layers()
    assert all(BANDS[band][0] <= problem.m <= BANDS[band][1] for problem in problems)
    assert {problem.scheme for problem in problems} == {"block", "int8"}


def test_the_sweep_stops_at_its_time_limit():
    tool = runpy.run_path(str(SWEEP))
    problems = tool["problems_of"](tool["parse"](["plans.csv", "--seconds", "-1"]))
    assert len(list(itertools.islice(problems, 10))) == len(BANDS)
