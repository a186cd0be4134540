"""SGLang on a GPU, with CUDA graphs. Run this file alone, as the others hide the GPU from it."""

import os

import pytest
import torch

if not torch.cuda.is_available():
    pytest.skip("needs a CUDA device", allow_module_level=True)
pytest.importorskip("sglang", reason="needs SGLang")
os.environ["SERVING_DEVICE"] = "cuda"

from served import (
    LAYERS,
    MOE_LAYERS,
    ON_A_GPU,
    QUANTISED_INPUTS,
    distance,
    reference,
    written_for_a_gpu,
)
from sglang_workers import REFUSED, assert_generates, expected_logits, serve


@pytest.mark.parametrize(("kind", "name"), [each for each in ON_A_GPU if each[1] not in REFUSED])
def test_it_serves_what_octavo_writes(kind, name, tmp_path):
    folder = written_for_a_gpu(kind, name, tmp_path)
    served = serve(folder)
    assert len(served.taken()) == (LAYERS if kind == "llama" else MOE_LAYERS) // 2
    assert served.runner.decode_cuda_graph_runner is not None
    error = distance(served.logits(), expected_logits(reference(folder)))
    assert error < (0.1 if name in QUANTISED_INPUTS else 0.02)


@pytest.mark.parametrize(("kind", "layers"), [("llama", LAYERS), ("qwen3_moe", MOE_LAYERS)])
def test_an_engines_graphs_follow_an_update(checkpoint, kind, layers, tmp_path):
    assert_generates([checkpoint("int4", seed, kind) for seed in (0, 1)], tmp_path, layers)
