"""`octavo quantize` and `octavo generate`."""

import json
import os
import re
import shutil

import pytest
import torch

from octavo._cli import main
from octavo._models import write
from tiny_models import edit_tensors, saved

PUBLISHED = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture
def plain(tmp_path):
    saved("llama", tmp_path / "plain", max_shard_size="500KB")
    return tmp_path / "plain"


def quantize(*arguments):
    return main(["quantize", *map(str, arguments)])


def names_in(folder):
    return {path.name for path in folder.iterdir()}


def test_writes_the_standard_files_and_reports_each_layer(plain, tmp_path, capsys):
    for name in ("tokenizer.json", "tokenizer_code.py", "notes.txt"):
        (plain / name).write_text("{}")
    assert quantize(plain, tmp_path / "out") == 0
    assert names_in(plain) - names_in(tmp_path / "out") == {"tokenizer_code.py", "notes.txt"}
    assert json.loads((tmp_path / "out" / "config.json").read_text())["quantization_config"] == {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
        "modules_to_not_convert": ["lm_head"],
    }
    errors = re.findall(r"\] +([\d.]+)% model\.layers", capsys.readouterr().out)
    assert [2.4 < float(error) < 2.9 for error in errors] == [True] * 14


def test_holds_one_file_at_a_time(plain, tmp_path, monkeypatch):
    events, read, save = [], write.files.TensorFiles.read, write.save_file
    monkeypatch.setattr(
        write.files.TensorFiles,
        "read",
        lambda self, key: events.append(self.entries[key].path.name) or read(self, key),
    )
    monkeypatch.setattr(
        write, "save_file", lambda *args, **named: events.append("saved") or save(*args, **named)
    )
    assert quantize(plain, tmp_path / "out") == 0
    batches = " ".join(events).split("saved")[:-1]
    assert [set(batch.split()) for batch in batches] == [
        {path.name} for path in sorted(plain.glob("*.safetensors"))
    ]


def test_never_overwrites_unasked_and_then_only_a_checkpoint(plain, tmp_path, capsys):
    out = tmp_path / "out"
    out.mkdir()
    assert quantize(plain, out) == 0
    assert quantize(plain, out, "--format", "w4a8") == 1
    assert "--overwrite" in capsys.readouterr().err
    assert '"fp8"' in (out / "config.json").read_text()
    assert quantize(plain, out, "--format", "w4a8", "--overwrite") == 0
    assert '"qoq"' in (out / "config.json").read_text()
    (out / "tokenizer_training.py").touch()
    (tmp_path / "other").mkdir()
    (tmp_path / "other" / "words.model").touch()
    for target, complaint in [
        (out, "tokenizer_training.py would be lost"),
        (tmp_path / "other", "no config.json"),
        (plain, "apart from"),
        (tmp_path, "apart from"),
    ]:
        assert quantize(plain, target, "--overwrite") == 1
        assert complaint in capsys.readouterr().err
    assert names_in(tmp_path) == {"plain", "out", "other"}


def linked(folder, targets):
    folder.mkdir(parents=True)
    for target in targets:
        (folder / target.name).symlink_to(os.path.relpath(target, folder))
    return folder


@pytest.mark.parametrize("route", ["files", "one file", "a link in between", "a nested file"])
def test_never_replaces_what_the_source_reaches_through_links(plain, tmp_path, capsys, route):
    source, out = tmp_path / "source", plain
    if route == "files":
        linked(source, plain.iterdir())
    elif route == "a link in between":
        out = linked(tmp_path / "between", plain.iterdir())
        linked(source, out.iterdir())
    else:
        shutil.copytree(plain, source)
        shard = min(plain.glob("*.safetensors"))
        if route == "one file":
            (source / shard.name).unlink()
            (source / shard.name).symlink_to(shard)
        else:
            linked(source / "original", [shard])
    before = {path: path.read_bytes() for path in source.rglob("*") if path.is_file()}
    assert quantize(source, out, "--overwrite") == 1
    assert "apart from" in capsys.readouterr().err
    assert {path: path.read_bytes() for path in before} == before


def test_links_that_lead_elsewhere_are_no_obstacle(plain, tmp_path):
    source = linked(tmp_path / "source", plain.iterdir())
    (source / "itself").symlink_to(source)
    (source / "loop").symlink_to("loop")
    (source / "dangling").symlink_to("absent")
    assert quantize(source, tmp_path / "out") == 0
    assert quantize(source, tmp_path / "out", "--overwrite") == 0


@pytest.mark.parametrize(("fault", "status"), [(KeyboardInterrupt, 130), (OSError, 1)])
@pytest.mark.parametrize("replacing", [False, True])
def test_an_interrupted_run_leaves_nothing_that_looks_finished(
    plain, tmp_path, monkeypatch, fault, status, replacing
):
    if replacing:
        assert quantize(plain, tmp_path / "out") == 0
    before, save = set(tmp_path.rglob("*")), write.save_file

    def fail_on_the_second(tensors, path, **named):
        if any(path.parent.iterdir()):
            # What a kill would leave.
            assert path.parent.name.startswith(".out.partial")
            assert "config.json" not in names_in(path.parent)
            raise fault
        save(tensors, path, **named)

    monkeypatch.setattr(write, "save_file", fail_on_the_second)
    assert quantize(plain, tmp_path / "out", "--overwrite") == status
    assert set(tmp_path.rglob("*")) == before


@pytest.mark.parametrize("form", ["fp8", "w4a8"])
def test_a_bad_source_is_named(tmp_path, capsys, form):
    saved("llama", tmp_path / "plain")
    assert quantize(tmp_path / "plain", tmp_path / "once", "--format", form) == 0
    key = "model.layers.0.mlp.up_proj.weight"
    edit_tensors(tmp_path / "plain", lambda tensors: tensors[key].fill_(torch.inf))
    for source, complaint in [
        ("plain", f"model.safetensors: {key}: "),
        ("once", "got quantised ones"),
        ("absent", "there is none"),
    ]:
        assert quantize(tmp_path / source, tmp_path / "out", "--format", form) == 1
        assert complaint in capsys.readouterr().err
    assert names_in(tmp_path) == {"plain", "once"}


@pytest.mark.hub
@pytest.mark.parametrize("form", ["fp8", "w4a8"])
def test_a_published_model_still_makes_sense(tmp_path, capsys, form):
    try:
        write.files.find_folder(PUBLISHED)
    except FileNotFoundError as error:
        pytest.skip(f"needs the hub: {error}")
    assert quantize(PUBLISHED, tmp_path / "out", "--format", form) == 0
    config = tmp_path / "out" / "config.json"
    config.write_text(config.read_text(), encoding="utf-8-sig")
    capsys.readouterr()
    assert (
        main(
            [
                "generate",
                str(tmp_path / "out"),
                "What is the capital of France?",
                "--max-tokens",
                "12",
            ]
        )
        == 0
    )
    printed = capsys.readouterr()
    assert "Paris" in printed.out
    assert re.search(r"[\d.]+ tokens/s", printed.err)
    assert main(["generate", str(tmp_path / "out"), "word " * 9000]) == 1
    assert "PROMPT: expected fewer than" in capsys.readouterr().err
