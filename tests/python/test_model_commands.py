"""`octavo quantize` and `octavo generate`."""

import json
import os
import re
import shutil
import signal
import stat

import pytest
import tokenizers
import torch
import transformers

from octavo._cli import main
from octavo._formats.files import TensorFiles
from octavo._models import write
from octavo._models.folders import find_folder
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
    kept = ["tekken.json", "LICENCE", "1_Pooling/config.json", "additional_chat_templates/a.jinja"]
    kept += ["value_head.safetensors", "voices/a.pth"]
    left = ["pytorch_model.bin", "original/params.json", ".git/HEAD"]
    for name in kept + left:
        (plain / name).parent.mkdir(exist_ok=True)
        (plain / name).write_text("{}")
    assert quantize(plain, tmp_path / "out") == 0
    assert [name for name in kept + left if (tmp_path / "out" / name).exists()] == kept
    assert quantize(plain, tmp_path / "out", "--overwrite") == 0
    (tmp_path / "out" / kept[1]).write_text("edited")
    assert quantize(plain, tmp_path / "out", "--overwrite") == 1
    assert json.loads((tmp_path / "out" / "config.json").read_text())["quantization_config"] == {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
        "modules_to_not_convert": ["lm_head", "model.embed_tokens"],
    }
    errors = re.findall(r"\] +([\d.]+)% model\.layers", capsys.readouterr().out)
    assert [2.4 < float(error) < 2.9 for error in errors] == [True] * 2 * 14


def test_holds_one_file_at_a_time(plain, tmp_path, monkeypatch):
    events, read, save = [], TensorFiles.read, write.save_file
    monkeypatch.setattr(
        TensorFiles,
        "read",
        lambda self, key, *rest: (
            events.append(self.entries[key].path.name) or read(self, key, *rest)
        ),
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
    (out / "vocab.py").touch()
    (tmp_path / "other").mkdir()
    (tmp_path / "other" / "words.model").touch()
    for target, complaint in [
        (out, "vocab.py would be lost"),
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
            assert path.parent.name.startswith(".octavo-partial")
            assert "config.json" not in names_in(path.parent)
            raise fault
        save(tensors, path, **named)

    monkeypatch.setattr(write, "save_file", fail_on_the_second)
    assert quantize(plain, tmp_path / "out", "--overwrite") == status
    assert set(tmp_path.rglob("*")) == before


def test_results_may_lie_within_their_source(plain):
    (plain / "fp8").mkdir()
    assert quantize(plain, plain / "fp8") == quantize(plain, plain / "fp8", "--overwrite") == 0
    assert quantize(plain, plain / "int4", "--format", "int4") == 0
    assert not (plain / "int4" / "fp8").exists()
    saved("llama", plain / "draft")
    assert quantize(plain, plain / "draft", "--overwrite") == 1


def test_sigterm_leaves_nothing(plain, tmp_path, monkeypatch):
    monkeypatch.setattr(write, "save_file", lambda *_, **__: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit, match="143"):
        quantize(plain, tmp_path / "deep" / "out")
    assert names_in(tmp_path) == {"plain"}
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_a_folder_that_exists_is_filled_and_never_replaced(plain, tmp_path):
    """It may be a mount point, or lie in a folder that cannot be written."""
    out = tmp_path / "parent" / "out"
    out.mkdir(0o700, parents=True)
    before, parent_before = out.stat(), out.parent.stat()
    assert quantize(plain, out) == quantize(plain, out, "--overwrite") == 0
    assert (out.stat().st_ino, stat.S_IMODE(out.stat().st_mode)) == (before.st_ino, 0o700)
    assert out.parent.stat().st_mtime_ns == parent_before.st_mtime_ns


def test_a_source_that_lacks_a_tensor_is_refused_before_any_work(tmp_path, capsys):
    saved("llama", tmp_path / "plain")
    edit_tensors(tmp_path / "plain", lambda tensors: tensors.pop("lm_head.weight"))
    assert quantize(tmp_path / "plain", tmp_path / "out") == 1
    printed = capsys.readouterr()
    assert not printed.out
    assert "lm_head.weight: expected this tensor" in printed.err


def test_a_result_that_would_not_load_is_not_kept(plain, tmp_path, monkeypatch, capsys):
    save = write.save_file

    def lose_the_scales(tensors, path, **named):
        save({key: x[:0] if "scale" in key else x for key, x in tensors.items()}, path, **named)

    monkeypatch.setattr(write, "save_file", lose_the_scales)
    assert quantize(plain, tmp_path / "out") == 1
    assert "weight_scale_inv: expected shape" in capsys.readouterr().err
    assert names_in(tmp_path) == {"plain"}


def test_generate_names_a_bad_prompt_or_template_in_one_line(plain, capsys):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, unk_token="a"))
    template = "{{ raise_exception('needs a system turn') }}"
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, chat_template=template
    ).save_pretrained(plain)
    for prompt, cause in [("a\udcff", "expected UTF-8"), ("a", "needs a system turn")]:
        capsys.readouterr()
        assert main(["generate", str(plain), prompt, "--format", "fp8"]) == 1
        (line,) = capsys.readouterr().err.splitlines()
        assert cause in line


@pytest.mark.parametrize("form", ["fp8", "w4a8", "nvfp4"])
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
@pytest.mark.parametrize("form", ["fp8", "w4a8", "int4"])
def test_a_published_model_still_makes_sense(tmp_path, capsys, form):
    try:
        find_folder(PUBLISHED)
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
