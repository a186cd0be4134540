"""Runs a whole vLLM engine on a GPU, in this process."""

import os
from contextlib import contextmanager
from unittest import mock

os.environ |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_NO_USAGE_STATS": "1"}

import torch
from vllm import LLM, SamplingParams

from serving_start import kernels_of


@contextmanager
def engine(folder, tokens, **options):
    length = max(64, len(tokens) + 1)
    llm = LLM(
        str(folder), skip_tokenizer_init=True, dtype="bfloat16", max_model_len=length,
        max_num_batched_tokens=length, max_num_seqs=1, kv_cache_memory_bytes=8 << 20,
        gpu_memory_utilization=0.01, **options,
    )  # fmt: skip
    try:
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()


def _continue(llm, tokens, **options):
    sampling = SamplingParams(temperature=0, ignore_eos=True, detokenize=False, **options)
    [result] = llm.generate([{"prompt_token_ids": tokens.tolist()}], sampling, use_tqdm=False)
    return result.outputs[0]


def prompt_logits(folder, tokens, **options):
    """The logits at each of the tokens, and the names of the quantised layers' kernels."""
    with engine(folder, tokens, enforce_eager=True, **options) as llm, torch.inference_mode():
        [model] = llm.apply_model(lambda model: model)
        states, forward = [], model.forward

        def recording(*arguments, **named):
            states.append(forward(*arguments, **named))
            return states[-1]

        with mock.patch.object(model, "forward", recording):
            _continue(llm, tokens, max_tokens=1)
        logits = model.compute_logits(states[0][: len(tokens)])
        return logits.float().cpu(), set(kernels_of(model).values())


def generate(folder, tokens, **options):
    """Four more tokens, and at each step the log-probability of every token."""
    with engine(folder, tokens, max_logprobs=-1, **options) as llm:
        output = _continue(llm, tokens, max_tokens=4, logprobs=llm.model_config.get_vocab_size())
    values = [[step[token].logprob for token in sorted(step)] for step in output.logprobs]
    return torch.tensor(output.token_ids), torch.tensor(values)
