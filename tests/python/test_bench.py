"""The benchmark and the plan sweep, on shapes so small that their times mean nothing."""

import csv
import itertools
import json
import runpy
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch

import octavo
from octavo import _native
from octavo._bench import contenders, humming
from octavo._bench.cases import (
    CpuCase,
    DenseCase,
    FourBitCase,
    GroupedCase,
    IndexerCase,
    LinearCase,
    MoeCase,
    StackCase,
    W4A8Case,
)
from octavo._bench.measure import compile_peers, measure
from octavo._bench.operands import rotation
from octavo._bench.report import summary
from octavo._bench.result import Result
from octavo._bench.schemes import SCHEMES
from octavo._bench.sets import LINEAR_SCHEMES, benchmark_layers, cases_of, drawn_cases, with_shapes
from octavo._bench.shapes import BANDS, model_layers
from octavo._bench.stored import random_stored
from octavo._cli import main
from octavo._plans import Plan, all_plans

SWEEP = Path(__file__).parents[2] / "tools" / "sweep_plans.py"
FOUR_BIT_SCHEMES = [name for name, scheme in SCHEMES.items() if scheme.is_four_bit]


def test_bench_writes_json_and_a_plot(tmp_path):
    assert main(["bench", "--shape", "4", "256", "512", "--peers", "--output", str(tmp_path)]) == 0
    [case] = json.loads((tmp_path / "results.json").read_text())["cases"]
    assert (case["m"], case["n"], case["k"]) == (4, 256, 512)
    assert case["octavo_us"] > case["limit_us"] > 0
    assert ">4x256x512</text>" in (tmp_path / "results.svg").read_text()


def test_bench_never_times_a_wrong_result(monkeypatch):
    def wrong(a, b):
        return lambda: octavo.matmul(a, b) * 1.01

    case, cpu = DenseCase("custom", 4, 128, 128), torch.device("cpu")
    right = contenders.matmuls([], constant_weights=False)
    monkeypatch.setattr(contenders, "matmuls", lambda *_: right | {"peer": wrong})
    result = measure(case, [], cpu, use_recorded=False)
    assert (result.live_us, list(result.failures)) == ({}, ["peer"])
    monkeypatch.setattr(contenders, "matmuls", lambda *_: {"octavo": wrong})
    with pytest.raises(RuntimeError, match="4x128x128: a row is off by"):
        measure(case, [], cpu, use_recorded=False)


def test_bench_prefers_a_live_time_to_a_recorded_one():
    case = DenseCase("custom", 1, 1, 1)
    results = [
        Result(case, octavo_us=1, live_us={"x": 8}, recorded_us={"x": 1, "y": 9}),
        Result(case, octavo_us=1, live_us={"x": 8}, recorded_us={"y": 2}),
    ]
    figures = summary(results)
    assert (figures["speedup"], figures["worst"]) == pytest.approx((4, 2))


def test_bench_limits():
    limits = [LinearCase("", 4096, 6144, 4096, name).limit_us for name in ("int8", "int8_bf16")]
    assert limits == pytest.approx([137.44, 257.70], abs=0.01)
    assert LinearCase("", 64, 4096, 4096, "channel").limit_us == pytest.approx(5.70, abs=0.01)
    limits = [DenseCase("", *shape).limit_us for shape in [(4096, 0, 7168), (64, 4096, 7168)]]
    assert limits == pytest.approx([28.43, 9.70], abs=0.01)
    assert DenseCase("", 4096, 4096, 7168).limit_us == pytest.approx(160.35, abs=0.01)


def test_bench_limits_count_the_scales_and_zeros_of_four_bit_weights():
    names = ("int4_bf16", "int4_zeros_bf16", "int4_g32_bf16", "mxfp4_bf16", "nvfp4_bf16")
    limits = [FourBitCase("", 1, 28672, 4096, name).limit_us for name in names]
    assert limits == pytest.approx([19.37, 19.51, 21.13, 19.95, 21.13], abs=0.01)
    assert FourBitCase("", 256, 6144, 4096, "int4_fp8").limit_us == pytest.approx(8.59, abs=0.01)


def test_bench_rotates_separate_copies_of_four_bit_weights():
    weight = random_stored(SCHEMES["int4_zeros_bf16"], 64, 256, torch.device("cpu")).weight()
    copies = rotation(weight, total=5 * 64 * 256 // 2)
    assert len({each.repacked.records.data_ptr() for each in copies}) == 5
    assert torch.equal(octavo.dequantize(copies[-1]), octavo.dequantize(weight))


def test_bench_limits_leave_out_idle_experts():
    assert GroupedCase("", (0, 64, 0, 64), 4096, 7168).limit_us == pytest.approx(19.40, abs=0.02)
    limits = [MoeCase("", "", tokens, 2048, 768, 128).limit_us for tokens in (1, 4, 1024)]
    assert limits == pytest.approx([12.06, 43.92, 195.69], abs=0.01)
    limits = [MoeCase("", "", m, 7168, 256, 384, 8, "int4_g32_bf16").limit_us for m in (1, 4096)]
    assert limits == pytest.approx([7.92, 450.97], abs=0.01)


@pytest.mark.parametrize(
    ("case", "function"),
    [
        (GroupedCase("", (3, 0, 5), 128, 256), "grouped_matmul"),
        (W4A8Case("", 3, 64, 256), "matmul"),
        (MoeCase("", "", 11, 256, 128, 9), "moe"),
        (MoeCase("", "", 11, 256, 128, 9, 4, "mxfp4_bf16", is_skewed=True), "moe"),
        *((LinearCase("", 3, 128, 256, scheme), "linear") for scheme in LINEAR_SCHEMES),
        *((FourBitCase("", 3, 32, 256, scheme), "linear") for scheme in FOUR_BIT_SCHEMES),
    ],
)
def test_bench_checks_each_kind_of_case_before_it_times_it(device, case, function, monkeypatch):
    assert measure(case, [], torch.device(device), use_recorded=False).octavo_us > 0
    right = getattr(octavo, function)
    monkeypatch.setattr(octavo, function, lambda *args, **named: right(*args, **named) * 1.1)
    with pytest.raises(RuntimeError, match="a row is off by"):
        measure(case, [], torch.device(device), use_recorded=False)


@pytest.mark.parametrize("is_paged", [False, True])
@pytest.mark.parametrize("selected", [0, 20])
def test_bench_checks_the_indexer_before_it_times_it(device, is_paged, selected, monkeypatch):
    case = IndexerCase("", 2 if is_paged else 1, 3, 128, is_paged, selected, heads=4, width=32)
    assert measure(case, [], torch.device(device), use_recorded=False).octavo_us > 0
    name = "indexer_select" if selected else "indexer_score"
    right = getattr(_native, name)
    monkeypatch.setattr(_native, name, lambda q, weights, *rest: right(q, -weights, *rest))
    with pytest.raises(RuntimeError, match=r"a row is off by|does not have its best keys"):
        measure(case, [], torch.device(device), use_recorded=False)


@pytest.mark.parametrize("spread", sorted({case.spread for case in cases_of(["select_hard"])}))
def test_bench_selects_from_hard_scores(device, spread):
    case = IndexerCase("", 2, 1, 128, True, 8, heads=4, width=32, spread=spread)
    assert measure(case, [], torch.device(device), use_recorded=False).octavo_us > 0


def test_bench_limits_of_the_indexer():
    cases = IndexerCase("", 1, 2048, 4096, False), IndexerCase("", 64, 1, 32768, True)
    assert [case.limit_us for case in cases] == pytest.approx([68.73, 91.29], abs=0.01)


@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize("form", ["fp8", "w4a8"])
def test_bench_checks_a_stack_of_layers_before_it_times_it(device, form, whole, monkeypatch):
    case = StackCase("", form, 2, whole, layers=1, hidden=512, width=256, cached_tokens=3)
    assert list(measure(case, [], torch.device(device), use_recorded=False).live_us) == [
        "torch_bf16"
    ]
    monkeypatch.setattr(
        "octavo.nn._linear.linear", lambda *args, **named: octavo.linear(*args, **named) * 1.05
    )
    with pytest.raises(RuntimeError, match="a row is off by"):
        measure(case, [], torch.device(device), use_recorded=False)


@pytest.mark.parametrize(("form", "rivals"), [("int4", {"torch_int4"}), ("nvfp4", set())])
def test_bench_checks_weight_only_cpu_cases(form, rivals, monkeypatch):
    run = partial(measure, CpuCase("", 3, 64, 256, form), [], torch.device("cpu"), False)
    assert set(run().live_us) == {"torch_bf16", "torch_fp32", *rivals}
    monkeypatch.setattr(octavo, "linear", lambda x, w, call=octavo.linear: call(x * 1.1, w))
    with pytest.raises(RuntimeError, match="a row is off by"):
        run()


@pytest.mark.parametrize("form", ["fp8", "w4a8"])
def test_bench_checks_the_cpu_cases_and_times_pytorch_beside_them(form, monkeypatch):
    cpu = torch.device("cpu")
    quantizer, layer = CpuCase("", 3, 0, 256, form), CpuCase("", 3, 64, 256, form)
    assert set(measure(quantizer, [], cpu, use_recorded=False).live_us) == {"torch_eager"}
    assert set(measure(layer, [], cpu, use_recorded=False).live_us) == {"torch_bf16", "torch_fp32"}
    for case, function in [
        (layer, "linear"),
        (quantizer, "quantize" if form == "fp8" else "quantize_int8"),
    ]:
        right = getattr(octavo, function)
        monkeypatch.setattr(octavo, function, lambda x, *rest, call=right: call(x * 1.1, *rest))
        with pytest.raises(RuntimeError, match=r"a row is off by|differ from the formula"):
            measure(case, [], cpu, use_recorded=False)


def test_bench_keeps_to_one_device(capsys):
    assert main(["bench", "--sets", "cpu_quantize", "quantize"]) == 1
    assert "a run of their own" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("case", "peers", "context"),
    [
        (LinearCase("", 3, 128, 256, "channel"), [], ["cublas_bf16"]),
        (LinearCase("", 3, 128, 256, "int8", "channel"), ["octavo_channel"], ["cublas_bf16"]),
        (LinearCase("", 3, 128, 256, "mxfp8_bf16"), ["torch_bf16"], []),
        (FourBitCase("", 3, 32, 256, "nvfp4_bf16"), [], ["cublas_bf16"]),
        (MoeCase("", "", 3, 256, 128, 9, beside_bf16=True), ["torch_bf16"], []),
    ],
)
def test_bench_counts_as_peers_only_those_that_do_the_same_job(device, case, peers, context):
    result = measure(case, [], torch.device(device), use_recorded=False)
    assert (list(result.live_us), list(result.context_us), result.failures) == (peers, context, {})


def test_bench_scales_recorded_times_by_the_drift_of_their_anchor():
    case = LinearCase("", 3, 128, 256, "channel", recorded_us={"peer": 3, "cublas_bf16": 12})
    result = measure(case, [], torch.device("cpu"), use_recorded=True)
    assert result.recorded_us == {"peer": pytest.approx(result.context_us["cublas_bf16"] / 4)}


@pytest.mark.parametrize(("factor", "peers"), [(1, ["humming"]), (1.1, [])])
def test_bench_checks_humming_on_the_same_weights(factor, peers, monkeypatch):
    def products(x, n, scheme):
        weight = random_stored(scheme, n, x.shape[1], x.device).weight()
        return [lambda: octavo.linear(x, weight) * factor]

    monkeypatch.setattr(humming, "products", products)
    case = FourBitCase("", 3, 32, 256, "mxfp4_bf16")
    result = measure(case, ["humming"], torch.device("cpu"), use_recorded=False)
    assert list(result.live_us) == peers


def test_bench_sets_the_sm80_back_end_against_marlin_alone(monkeypatch):
    monkeypatch.setattr(contenders, "_native", Mock(**{"ops.backend.return_value": "sm80"}))
    recorded = {peer for case in cases_of(["w4_decode", "w4_fp8"]) for peer in case.recorded_us}
    rivals = [peer for peer in recorded if contenders.competes(peer, torch.device("cuda"))]
    assert rivals == ["vllm_marlin"]


@pytest.mark.parametrize(
    ("case", "names"),
    [
        (W4A8Case("", 3, 64, 256), ["humming+int8", "humming+fp8"]),
        (FourBitCase("", 3, 32, 256, "mxfp4_fp8"), ["humming_without_quantiser"]),
    ],
)
def test_bench_goes_on_without_a_peer_that_cannot_load(case, names, monkeypatch):
    monkeypatch.setitem(sys.modules, "humming.layer", None)
    compile_peers([case], ["humming"], torch.device("cpu"))
    result = measure(case, ["humming"], torch.device("cpu"), use_recorded=False)
    assert list(result.failures) == names
    assert all(reason.startswith("ModuleNotFoundError") for reason in result.failures.values())
    assert result.octavo_us > 0


def test_bench_keeps_the_other_results_when_a_case_fails(tmp_path, monkeypatch, capsys):
    def wrong_for_two_rows(x, *rest, right=octavo.linear, **named):
        return right(x, *rest, **named) * (1.1 if len(x) == 2 else 1)

    monkeypatch.setattr(octavo, "linear", wrong_for_two_rows)
    shapes = ["--shape", "2", "128", "256", "--shape", "3", "128", "256"]
    sets = ["--sets", "int8_decode", "block_bf16_mid"]
    assert main(["bench", *shapes, *sets, "--peers", "--output", str(tmp_path)]) == 1
    assert "2 of 4 cases failed, first int8_decode 2x128x256: a row is" in capsys.readouterr().err
    cases = json.loads((tmp_path / "results.json").read_text())["cases"]
    assert [(case["scheme"], case["m"]) for case in cases] == [("int8", 3), ("block_bf16", 3)]
    assert list(map(json.loads, (tmp_path / "cases.jsonl").read_text().splitlines())) == cases
    assert ">octavo_channel</text>" in (tmp_path / "results.svg").read_text()


@pytest.mark.parametrize("band", BANDS)
@pytest.mark.parametrize("kind", ["dense", "w4a8", "channel", "int8_bf16", "w4"])
def test_bench_draws_other_layers_from_a_seed(kind, band):
    def shapes(name, seed):
        return [(case.m, case.n, case.k) for case in drawn_cases([name], seed)]

    name, (least, most) = f"{kind}_{band}", BANDS[band]
    assert shapes(name, 1) == shapes(f"dense_{band}", 1) != shapes(name, 2)
    assert all(least <= m <= most for m, _, _ in shapes(name, 1))
    assert len({(n, k) for _, n, k in shapes(name, 1)} - benchmark_layers()) == 20
    assert not any(case.recorded_us for case in drawn_cases([name], 1))


def test_bench_gives_other_shapes_every_scheme_and_band_of_a_set():
    schemes = {case.scheme for case in cases_of(["w4_mid"])}
    assert len(schemes) == 5
    assert {case.scheme for case in drawn_cases(["w4_mid"], 1)} == schemes
    assert {case.scheme for case in with_shapes(["w4_mid"], [(1, 16, 128)])} == schemes
    rows = [case.m for case in drawn_cases(["w4_fp8"], 1)]
    assert BANDS["mid"][0] <= min(rows) < BANDS["prefill"][0] <= max(rows)


def test_bench_keeps_to_the_formats_that_are_asked_for(tmp_path, capsys):
    options = ["--sets", "w4_decode", "--shape", "3", "32", "256", "--output", str(tmp_path)]
    assert main(["bench", *options, "--peers", "--formats", "nvfp4_bf16", "int4_fp8"]) == 0
    [case] = json.loads((tmp_path / "results.json").read_text())["cases"]
    assert case["scheme"] == "nvfp4_bf16"
    assert main(["bench", *options, "--peers", "--formats", "int4_fp8"]) == 1
    assert "--formats: expected one that the sets have" in capsys.readouterr().err


def test_bench_has_the_layers_of_a_known_model():
    # Llama-3-70B's four layers on one of 8 ranks.
    assert {(1280, 8192), (8192, 1024), (7168, 8192), (8192, 3584)} < set(model_layers())


def test_bench_times_light_sets_first():
    names = ["channel_prefill", "dense_mid", "int8_decode"]
    assert list(dict.fromkeys(case.set for case in cases_of(names))) == names[::-1]


def test_bench_refuses_other_shapes_for_a_set_that_is_not_dense(capsys):
    assert main(["bench", "--sets", "moe", "--shape", "1", "128", "128"]) == 1
    assert "--sets: expected sets of dense GPU matmuls" in capsys.readouterr().err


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
    sizes = ("block_rows", "block_cols", "has_zeros")
    assert [(row["weights"], *(int(row[size]) for size in sizes)) for row in chosen] == [
        (scheme.weights, *scheme.block(256), scheme.has_zeros) for scheme in SCHEMES.values()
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
