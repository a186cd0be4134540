import json
import re
import runpy
from importlib import metadata
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import octavo
from octavo._bench import contenders
from octavo._bench.cases import (
    SETS,
    CpuCase,
    DenseCase,
    GroupedCase,
    MoeCase,
    StackCase,
    W4A8Case,
    load_cases,
)
from octavo._bench.measure import measure
from octavo._bench.report import summary
from octavo._bench.result import Result
from octavo._cli import main

ROOT = Path(__file__).parents[2]


def errors_in(text):
    return [float(error) for error in re.findall(r"([\d.]+)%", text)]


def test_the_version_is_the_same_everywhere():
    assert metadata.version("octavo") == octavo.__version__
    assert f"octavo VERSION {octavo.__version__} " in (ROOT / "CMakeLists.txt").read_text()


def test_info_shows_a_plan(capsys):
    assert main(["info", "--shape", "4", "4096", "7168"]) == 0
    assert re.search(r"plan on .*: sm[89]0 ", capsys.readouterr().out)


def test_demo_shows_the_error(capsys):
    assert main(["demo", "--tokens", "2"]) == 0
    fp8, w4a8 = errors_in(capsys.readouterr().out)
    assert 3 < fp8 < 4.5
    assert 9 < w4a8 < 11


def test_demo_runs_a_checkpoints_matrices(tmp_path, capsys):
    tensors = {
        "up": torch.randn(200, 128).half(),
        "odd": torch.randn(30, 50),
        "bias": torch.ones(9),
    }
    save_file(tensors, tmp_path / "model.safetensors")
    assert main(["demo", "--weights", str(tmp_path / "model.safetensors")]) == 0
    text = capsys.readouterr().out
    assert "16 x 200 x 128" in text
    assert [2 < error < 5 for error in errors_in(text)[::2]] == [True, True]
    assert [5 < error < 12 for error in errors_in(text)[1::2]] == [True, True]


def test_demo_names_the_file_it_cannot_use(tmp_path, capsys):
    save_file({"bias": torch.ones(99)}, tmp_path / "vectors")
    (tmp_path / "cut").write_bytes((tmp_path / "vectors").read_bytes()[:-8])
    for name, reason in {"absent": "there is none", "cut": "whole", "vectors": "no unq"}.items():
        assert main(["demo", "--weights", str(tmp_path / name)]) == 1
        assert re.match(f"octavo: {tmp_path / name}: .*{reason}", capsys.readouterr().err)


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
    assert {case.set for case in load_cases()} == set(SETS)
    limits = [DenseCase("", *shape).limit_us for shape in [(4096, 0, 7168), (64, 4096, 7168)]]
    assert limits == pytest.approx([28.43, 9.70], abs=0.01)
    assert DenseCase("", 4096, 4096, 7168).limit_us == pytest.approx(160.35, abs=0.01)


def test_bench_limits_leave_out_idle_experts():
    assert GroupedCase("", (0, 64, 0, 64), 4096, 7168).limit_us == pytest.approx(19.40, abs=0.02)
    assert MoeCase("", "", 1, 2048, 768, 128).limit_us == pytest.approx(12.06, abs=0.01)


@pytest.mark.parametrize(
    ("case", "function"),
    [
        (GroupedCase("", (3, 0, 5), 128, 256), "grouped_matmul"),
        (W4A8Case("", 3, 64, 256), "matmul"),
        (MoeCase("", "", 3, 256, 128, 9), "moe"),
    ],
)
def test_bench_checks_each_kind_of_case_before_it_times_it(device, case, function, monkeypatch):
    assert measure(case, [], torch.device(device), use_recorded=False).octavo_us > 0
    right = getattr(octavo, function)
    monkeypatch.setattr(octavo, function, lambda *args, **named: right(*args, **named) * 1.1)
    with pytest.raises(RuntimeError, match="a row is off by"):
        measure(case, [], torch.device(device), use_recorded=False)


@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize("form", ["fp8", "w4a8"])
def test_bench_checks_a_stack_of_layers_before_it_times_it(device, form, whole, monkeypatch):
    case = StackCase("", form, 2, whole, layers=1, hidden=512, width=256, cached_tokens=3)
    assert list(measure(case, [], torch.device(device), use_recorded=False).live_us) == [
        "torch_bf16"
    ]
    monkeypatch.setattr("octavo.nn._linear.linear", lambda *args: octavo.linear(*args) * 1.05)
    with pytest.raises(RuntimeError, match="a row is off by"):
        measure(case, [], torch.device(device), use_recorded=False)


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


@pytest.mark.parametrize(("name", "least", "most"), [("linear", 0.03, 0.045), ("moe", 0.05, 0.08)])
def test_the_python_examples(capsys, name, least, most):
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"))
    assert least < float(capsys.readouterr().out.split()[-1]) < most
