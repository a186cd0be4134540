"""A causal model's perplexity on a text file, unquantised and from quantised checkpoints."""

import argparse
import importlib
import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import octavo
from octavo._devices import best_device


@torch.no_grad()
def perplexity(model: Any, windows: Tensor) -> float:
    losses = [float(model(ids, labels=ids).loss) for ids in windows.to(model.device).split(1)]
    return math.exp(sum(losses) / len(losses))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("original", help="a folder, or a name on the hub")
    parser.add_argument("quantized", nargs="*", help="folders from octavo quantize")
    parser.add_argument("--window", type=int, default=1024, help="tokens")
    parser.add_argument("--windows", type=int, default=16)
    args = parser.parse_args()

    transformers = importlib.import_module("transformers")
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.original)
    ids = tokenizer(args.text.read_text(), return_tensors="pt", verbose=False).input_ids[0]
    windows = ids.unfold(0, args.window, args.window)[: args.windows]
    # In fp32, so that the differences are those of quantising alone.
    original = transformers.AutoModelForCausalLM.from_pretrained(args.original, dtype=torch.float32)
    base = perplexity(original.to(best_device()), windows)
    print(f"{args.original}: {base:.3f} on {windows.numel()} tokens", flush=True)
    for folder in args.quantized:
        figure = perplexity(octavo.from_pretrained(folder, dtype=torch.float32), windows)
        print(f"{folder}: {figure:.3f} ({figure / base - 1:+.1%})", flush=True)


if __name__ == "__main__":
    main()
