"""Whole vLLM engines on a GPU. Run this file alone, as the others hide the GPU from vLLM."""

import pytest
import torch

if not torch.cuda.is_available():
    pytest.skip("needs a CUDA device", allow_module_level=True)
pytest.importorskip("vllm", reason="needs vLLM, with its kernels")

import vllm_engine
from served import (
    ON_A_GPU,
    QUANTISED_INPUTS,
    TOKENS,
    distance,
    generation_error,
    reference,
    written_for_a_gpu,
)


@pytest.mark.parametrize(("kind", "name"), ON_A_GPU)
@pytest.mark.parametrize("is_on", [True, False], ids=["octavo", "stock"])
def test_it_serves_what_octavo_writes(kind, name, is_on, tmp_path):
    folder = written_for_a_gpu(kind, name, tmp_path)
    got, kernels = vllm_engine.prompt_logits(folder, TOKENS, additional_config={"octavo": is_on})
    assert {"Octavo" in each for each in kernels} == {is_on}
    # vLLM's own kernels quantise MXFP4's inputs, whatever the checkpoint says.
    quantises = name in QUANTISED_INPUTS or (name == "mxfp4" and not is_on)
    error = distance(got, reference(folder)(TOKENS[None]).logits[0].detach())
    assert error < (0.1 if quantises else 0.02)


@pytest.mark.parametrize(("kind", "name"), [("llama", "fp8-channel"), ("qwen3_moe", "fp8")])
def test_it_generates_with_the_compiler_and_graphs(checkpoint, kind, name):
    folder = checkpoint(name, kind=kind)
    generated = vllm_engine.generate(folder, TOKENS, additional_config={"octavo": True})
    assert generation_error(folder, *generated) < 0.1
