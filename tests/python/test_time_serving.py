"""The parts of tools/time_serving.py that need no vLLM."""

import json

import pytest
import torch

from serving_models import randomise
from time_serving import gains, main, medians, table

LLAMA = "Llama-3-8B, INT4"


def start(side, decode_us, prefill_us, model="llama-int4", device="H100"):
    return {
        "model": model, "side": side, "device": device, "versions": {"vllm": "0.36.0"},
        "start_s": 50, "weight_bytes": 5 << 30,
        "step_us": {"batch 1": decode_us, "prefill": prefill_us},
    }  # fmt: skip


ROWS = [
    *(start("octavo", us, 100_000) for us in (9000, 2000, 1900)),
    start("stock", 3000, 90_000),
    start("linear=marlin", 2500, 150_000),
    start("stock", 4000, 80_000, model="qwen-fp8"),
]


def test_a_gain_is_of_medians_and_over_the_fastest_other_side_at_each_step():
    assert gains(medians(ROWS)[LLAMA]) == {"batch 1": 1.25, "prefill": 0.9}


def test_the_table_has_a_gain_only_for_models_with_both_sides():
    lines = table(ROWS).splitlines()
    assert f"| {LLAMA} | octavo | 3 | 2.00 | 100.00 | 50 | 5.00 |" in lines
    assert [x for x in lines if "gain" in x] == [f"| {LLAMA} | gain |  | 1.25x | 0.90x |  |  |"]


def test_devices_are_not_compared():
    with pytest.raises(ValueError, match="H100, H200"):
        medians([*ROWS, start("stock", 1, 1, device="H200")])


def test_recorded_results_are_plotted(tmp_path):
    pytest.importorskip("matplotlib")
    results, plot = tmp_path / "results.jsonl", tmp_path / "plot.svg"
    results.write_text("".join(f"{json.dumps(row)}\n" for row in ROWS))
    assert main([str(results), "--starts", "0", "--plot", str(plot)]) == 0
    assert all(text in plot.read_text() for text in (">1.25<", ">0.90<", "H100"))


def test_a_misspelt_side_is_refused(tmp_path, capsys):
    with pytest.raises(SystemExit):
        main([str(tmp_path / "results.jsonl"), "--sides", "marlin"])
    assert "got marlin" in capsys.readouterr().err


@pytest.mark.parametrize("is_packed", [False, True])
def test_random_weights_are_centred_and_of_a_trained_size(is_packed):
    name, dtype = ("weight_packed", torch.int32) if is_packed else ("weight", torch.float8_e4m3fn)
    codes, scale, layer = torch.empty(256, 256, dtype=dtype), torch.empty(1), torch.nn.Module()
    layer.register_parameter(name, torch.nn.Parameter(codes, requires_grad=False))
    layer.weight_scale = torch.nn.Parameter(scale)
    randomise(layer)
    values = (codes[..., None] >> torch.arange(0, 32, 4) & 15) - 8 if is_packed else codes.float()
    assert float((values * scale).std()) == pytest.approx(0.02, rel=0.05)
    assert abs(float((values * scale).mean())) < 5e-4
