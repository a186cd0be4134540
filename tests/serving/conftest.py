import logging
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import tiny_models
from served import EXPERT_RECIPES, OWN, RECIPES, SIZES

FOREIGN = {"llama": RECIPES, "qwen3_moe": EXPERT_RECIPES, "gpt_oss": ["gpt-oss"]}


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """By name: one of `OWN`, which differ with the seed, or of `FOREIGN`."""
    roots = {kind: tmp_path_factory.mktemp(kind) for kind in FOREIGN}

    def folder(name, seed=0, kind="llama"):
        root = roots[kind]
        if name not in OWN:
            if not (root / name).exists():
                program = Path(tiny_models.__file__).with_name("foreign_checkpoints.py")
                subprocess.run([sys.executable, program, root, kind, *FOREIGN[kind]], check=True)
            return root / name
        if not (parent := root / f"{name}-{seed}").exists():
            torch.manual_seed(seed)
            tiny_models.quantized(kind, parent, *OWN[name], **SIZES)
        return parent / "out"

    return folder


@pytest.fixture(scope="session")
def moe_checkpoint(checkpoint):
    return lambda name, seed=0: checkpoint(
        name, seed, "gpt_oss" if name == "gpt-oss" else "qwen3_moe"
    )


@pytest.fixture
def log(monkeypatch):
    """The plug-ins' lines."""
    lines = []
    for logger in map(logging.getLogger, ("vllm.octavo", "sglang.octavo")):
        monkeypatch.setattr(logger, "isEnabledFor", lambda _: True)
        monkeypatch.setattr(logger, "handle", lambda record: lines.append(record.getMessage()))
    return lines
