"""Generate text from a checkpoint, and time it."""

import argparse
import sys
import time
from typing import Any

import torch
from torch import Tensor

import octavo
from octavo._cli import common
from octavo._models.checkpoint import transformers
from octavo._models.recipe import FORMATS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a folder, or a name on the hub")
    parser.add_argument("prompt", metavar="PROMPT")
    parser.add_argument(
        "--format", choices=FORMATS, help="quantise an unquantised model as it loads"
    )
    common.add_input_format(parser, "what the model's config says")
    parser.add_argument(
        "--max-tokens", type=common.positive, default=128, help="default: %(default)s"
    )
    parser.add_argument(
        "--raw", action="store_true", help="continue the prompt, with no chat template"
    )
    parser.add_argument("--device", help="such as cpu or cuda:1 (default: the best)")


def run(args: argparse.Namespace) -> None:
    try:
        args.prompt.encode()
    except UnicodeEncodeError as error:
        raise ValueError(
            f"PROMPT: expected UTF-8, but character {error.start + 1} is not"
        ) from None
    if not sys.stderr.isatty():
        transformers().logging.disable_progress_bar()
    model = octavo.from_pretrained(
        args.model, device=args.device, format=args.format, input_format=args.input_format
    )
    if not model.can_generate():
        raise ValueError(
            f"{args.model}: expected a model that generates text, got {type(model).__name__}"
        )
    tokenizer = transformers().AutoTokenizer.from_pretrained(
        model.name_or_path, config=model.config, trust_remote_code=False
    )
    chats = bool(tokenizer.chat_template) and not args.raw
    text = args.prompt
    if chats:
        turns = [{"role": "user", "content": text}]
        try:
            text = tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
        except Exception as error:  # A template is a program, and can fail in any way.
            raise ValueError(
                f"{args.model}: its chat template failed, which --raw avoids: {error}"
            ) from None
    ids = tokenizer(text, add_special_tokens=not chats, return_tensors="pt").input_ids.to(
        model.device
    )
    if not ids.numel():
        raise ValueError(
            f"PROMPT: expected text that the tokenizer in {args.model} can read, got no tokens"
        )
    room = getattr(model.config.get_text_config(), "max_position_embeddings", None) or sys.maxsize
    if ids.numel() >= room:
        raise ValueError(
            f"PROMPT: expected fewer than the model's {room} tokens, got {ids.numel()}"
        )

    stream = _TimedStream(
        transformers().TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    )
    model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=min(args.max_tokens, room - ids.numel()),
        do_sample=False,
        num_beams=1,
        pad_token_id=tokenizer.pad_token_id or tokenizer.eos_token_id,
        streamer=stream,
    )
    start, first, *rest = stream.times
    rate = f", then {len(rest) / (rest[-1] - first):.1f} tokens/s" if rest else ""
    timing = f"{1 + len(rest)} tokens: the first in {first - start:.2f} s{rate}"
    print(f"{timing}, on {common.describe(model.device)}", file=sys.stderr)


class _TimedStream:
    """Notes when the prompt comes, and then each token."""

    def __init__(self, printer: Any) -> None:
        self._printer = printer
        self.times: list[float] = []

    def put(self, tokens: Tensor) -> None:
        self.times.append(time.perf_counter())
        self._printer.put(tokens)

    def end(self) -> None:
        self._printer.end()
