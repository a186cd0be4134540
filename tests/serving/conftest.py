import logging
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import tiny_models
from served import OWN, RECIPES, SIZES


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """By name: one of `OWN`, which differ with the seed, or of `RECIPES`."""
    root = tmp_path_factory.mktemp("checkpoints")

    def folder(name, seed=0):
        if name not in OWN:
            if not (root / name).exists():
                program = Path(tiny_models.__file__).with_name("foreign_checkpoints.py")
                subprocess.run([sys.executable, program, root, *RECIPES], check=True)
            return root / name
        if not (parent := root / f"{name}-{seed}").exists():
            torch.manual_seed(seed)
            tiny_models.quantized("llama", parent, *OWN[name], **SIZES)
        return parent / "out"

    return folder


@pytest.fixture
def log(monkeypatch):
    """The plug-ins' lines."""
    lines = []
    for logger in map(logging.getLogger, ("vllm.octavo", "sglang.octavo")):
        monkeypatch.setattr(logger, "isEnabledFor", lambda _: True)
        monkeypatch.setattr(logger, "handle", lambda record: lines.append(record.getMessage()))
    return lines
