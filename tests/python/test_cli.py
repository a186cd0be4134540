import re
import runpy
from importlib import metadata
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import octavo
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
    text = capsys.readouterr().out
    fp8, channel, fp8_alone, int8, int8_alone, w4a8, int4, mxfp4, nvfp4 = errors_in(text)
    assert 3 < fp8 < 4.5
    # A GPU may leave so few inputs unquantised, even where it is allowed to quantise them.
    assert 2.4 < channel < 4.5
    assert 0.7 < int8 < 1.5
    assert 2.4 < fp8_alone < 2.9
    assert 0.7 < int8_alone < 1
    assert re.findall(r"weight-only +(\w+)", text) == ["bf16", "bf16"]
    assert 9 < w4a8 < 11
    assert 7.5 < int4 < 8.5
    assert 11 < mxfp4 < 12.5
    assert 9 < nvfp4 < 10


def test_demo_runs_a_checkpoints_matrices(tmp_path, capsys):
    tensors = {
        "up": torch.randn(200, 128).half(),
        "odd": torch.randn(30, 50),
        "bias": torch.ones(9),
    }
    save_file(tensors, tmp_path / "model.safetensors")
    path = str(tmp_path / "model.safetensors")
    assert main(["demo", "--weights", path, "--formats", "fp8", "w4a8"]) == 0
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


@pytest.mark.parametrize(("name", "least", "most"), [("linear", 0.03, 0.045), ("moe", 0.05, 0.08)])
def test_the_python_examples(capsys, name, least, most):
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"))
    assert least < float(capsys.readouterr().out.split()[-1]) < most
