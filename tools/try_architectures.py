"""Quantises a tiny model of each causal architecture, and loads it in Octavo and in transformers.

It prints a line for each, and fails if Octavo writes a checkpoint that it then reads wrongly, or if
transformers reads one wrongly and Octavo gave no warning of that. transformers is given no
options, and then `dequantize=True`, with which it may raise an error but not be wrong.
"""

import argparse
import contextlib
import io
import json
import logging
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import octavo
from octavo._cli import main as command
from octavo._models.recipe import FORMATS

# Any setting whose name ends so gets this value. The first that matches counts.
SIZES = {
    ("vocab_size", "vocab_size_per_layer_input"): 256,
    ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "coder_layers"): 4,
    ("attention_heads", "key_value_heads", "n_head", "n_heads", "num_heads", "kv_heads"): 4,
    ("hidden_size", "n_embd", "d_model", "emb_dim", "embed_dim", "embedding_size", "_rank"): 128,
    ("intermediate_size", "ffn_dim", "ffn_hidden_size", "d_ff", "dff", "n_inner"): 128,
    ("head_dim", "kv_channels"): 32,
    ("rotary_dim",): 16,
    ("experts_per_tok", "_experts", "moe_topk", "top_k_experts", "moe_k"): 4,
    ("n_group", "topk_group", "first_k_dense_replace", "n_groups"): 1,
    ("_token_id",): 0,
}
# What some architectures need besides.
CHANGES: dict[str, dict[str, Any]] = {
    "bailing_hybrid": {"n_group": 1, "topk_group": 1},
    "deepseek_v2": {"num_experts_per_tok": 4},
    "falcon_h1": {"mamba_d_ssm": 256, "mamba_d_head": 64},
    "gemma3n_text": {"num_kv_shared_layers": 0},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "kimi_linear": {"num_experts_per_token": 4},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"head_dim": 64},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "reformer": {"is_decoder": True, "axial_pos_embds": False},
    "xlnet": {"d_head": 32},
    "xmod": {"default_language": "en_XX"},
    "zamba2": {"attention_head_dim": 64, "attention_hidden_size": 256, "mamba_headdim": 32},
}
MOST_PARAMETERS = 40_000_000
IDS = torch.arange(5, 21).view(2, -1)
SAME = 0.03  # Readers may round the weights to bf16.


def shrunk(config: dict[str, Any], is_bold: bool) -> dict[str, Any]:
    """If bold, it leaves out what describes each layer, and fills in sizes that were left out."""
    result: dict[str, Any] = {}
    layers = config.get("num_hidden_layers")
    for key, value in config.items():
        if isinstance(value, dict) and "model_type" in value:
            result[key] = shrunk(value, is_bold)
        elif (type(value) is int and value > 0) or (value is None and is_bold):
            result[key] = next((size for ends, size in SIZES.items() if key.endswith(ends)), value)
        elif isinstance(value, list) and len(value) == layers:
            result |= {} if is_bold else {key: value[:4]}
        elif key != "per_layer_config":
            result[key] = value
    return result | CHANGES.get(config["model_type"], {})


def tiny_model(kind: str, folder: Path) -> Any:
    """None unless transformers itself can build, save, load and run it."""
    make = transformers.AutoModelForCausalLM
    for is_bold in (False, True):
        with contextlib.suppress(Exception):
            usual = transformers.AutoConfig.for_model(kind)
            config = type(usual).from_dict(shrunk(usual.to_dict(), is_bold))
            with torch.device("meta"):
                if make.from_config(config).num_parameters() > MOST_PARAMETERS:
                    continue
            torch.manual_seed(0)
            make.from_config(config, dtype=torch.float32).save_pretrained(folder)
            model = make.from_pretrained(folder)
            if logits(model).isfinite().all():
                return model
    return None


@torch.no_grad()
def logits(model: Any) -> Tensor:
    result: Tensor = model(IDS, use_cache=False).logits
    return result


def distance(got: Any, want: Any) -> float:
    return float((logits(got) - logits(want)).norm() / logits(want).norm())


def read_by_transformers(folder: Path, dequantize: bool = False) -> Any:
    """With unquantised inputs. Block FP8 is always dequantised, as it is where there is no GPU."""
    method = json.loads((folder / "config.json").read_text())["quantization_config"]["quant_method"]
    options: dict[str, Any] = {}
    if method == "fp8":
        options["quantization_config"] = transformers.FineGrainedFP8Config(dequantize=True)
    elif dequantize:
        options["quantization_config"] = transformers.CompressedTensorsConfig(dequantize=True)
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(folder, **options)
    for module in model.modules():
        module.quantization_enabled = False
    return model


def fault_in_transformers(folder: Path, ours: Any, dequantize: bool) -> str:
    try:
        off = distance(read_by_transformers(folder, dequantize), ours)
    except Exception as error:
        return f"error: {error!r}"[:120]
    return "" if off < SAME else f"off by {off:.2f}"


def verdict(source: Path, out: Path, format: str) -> str:
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        printed, complaint = io.StringIO(), io.StringIO()
        with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(complaint):
            status = command(["quantize", str(source), str(out), "--format", format])
        is_warned = any("transformers misreads" in str(each.message) for each in warned)
        if status:
            return (
                f"{'FAILED' if printed.getvalue() else 'refused'}: {complaint.getvalue().strip()}"
            )
        ours = octavo.from_pretrained(out, device="cpu", input_format="none")
        direct = octavo.from_pretrained(source, device="cpu", format=format, input_format="none")  # type: ignore[arg-type]
        if not (off := distance(ours, direct)) < SAME:
            return f"FAILED: off by {off:.2f} from the model that is quantised as it loads"
        direct.save_pretrained(out.with_suffix(".saved"))
        if distance(octavo.from_pretrained(out.with_suffix(".saved"), device="cpu"), direct) > 1e-4:
            return "FAILED: changed by saving"
        if format == "w4a8":
            return "right"
        fault = fault_in_transformers(out, ours, dequantize=False)
        if not fault and format != "fp8":
            fault = fault_in_transformers(out, ours, dequantize=True)
            if fault.startswith("error"):
                return f"right, but not with dequantize=True: {fault}"
    if not fault:
        return "right, but warned" if is_warned else "right"
    return f"warned: {fault}" if is_warned else f"FAILED: in transformers: {fault}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", default=list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    args = parser.parse_args()
    transformers.logging.set_verbosity(logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    counts: dict[str, Counter[str]] = {format: Counter() for format in args.formats}
    for kind in args.kinds:
        with tempfile.TemporaryDirectory() as folder:
            if tiny_model(kind, source := Path(folder) / "plain") is None:
                print(f"{kind}: cannot be built tiny", flush=True)
                continue
            for format in args.formats:
                try:
                    found = verdict(source, Path(folder) / format, format)
                except Exception as error:
                    found = f"FAILED: {error!r}"
                counts[format][found.partition(":")[0]] += 1
                print(f"{kind} {format}: {found}"[:300], flush=True)
    for format, count in counts.items():
        print(f"{format}: {dict(count)}")
    sys.exit(any(count["FAILED"] for count in counts.values()))


if __name__ == "__main__":
    main()
