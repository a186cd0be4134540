"""Generates in a whole engine, around an update: `sglang_engine.py FIRST SECOND EP_SIZE OUT`.

This runs as a program, because an engine takes over its process's signals and children.
"""

import sys

import torch

from served import TOKENS
from sglang_workers import RANKS, options_of


def generate(engine):
    """Four tokens, and at each step the log-probability of every token."""
    result = engine.generate(
        input_ids=TOKENS.tolist(),
        sampling_params={"temperature": 0, "max_new_tokens": 4, "ignore_eos": True},
        return_logprob=True,
        token_ids_logprob=list(range(engine.tokenizer_manager.model_config.vocab_size)),
    )
    steps = result["meta_info"]["output_token_ids_logprobs"]
    values = [[value for value, *_ in step] for step in steps]
    return torch.tensor(result["output_ids"]), torch.tensor(values)


if __name__ == "__main__":
    from sglang import Engine

    first, second, ep_size, out = sys.argv[1:]
    options = options_of(first, tp_size=RANKS, ep_size=int(ep_size), log_level="info")
    with Engine(**options) as engine:
        before = generate(engine)
        succeeded, message, *_ = engine.update_weights_from_disk(second)
        assert succeeded, message
        torch.save([before, generate(engine)], out)
