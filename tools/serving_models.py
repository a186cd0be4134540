"""The models that time_serving.py times: published shapes, with random weights."""

import zlib
from typing import Any

import torch
from torch import Tensor

LLAMA = {
    "architectures": ["LlamaForCausalLM"], "model_type": "llama", "vocab_size": 128256,
    "num_hidden_layers": 32, "hidden_size": 4096, "intermediate_size": 14336,
    "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128,
    "max_position_embeddings": 8192, "rope_theta": 5e5, "rms_norm_eps": 1e-5,
}  # fmt: skip
QWEN = {
    "architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe", "vocab_size": 151936,
    "num_hidden_layers": 48, "hidden_size": 2048, "intermediate_size": 6144,
    "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128,
    "max_position_embeddings": 40960, "rope_theta": 1e6, "rms_norm_eps": 1e-6,
    "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768,
    "norm_topk_prob": True,
}  # fmt: skip


def _compressed(format: str, weights: dict[str, Any], inputs: Any = None) -> dict[str, Any]:
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return {
        "quant_method": "compressed-tensors", "format": format, "config_groups": {"all": group},
        "quantization_status": "compressed", "ignore": ["lm_head", r"re:.*mlp\.gate$"],
    }  # fmt: skip


BLOCK_FP8 = {
    "quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128],
    "modules_to_not_convert": ["lm_head", *(f"model.layers.{i}.mlp.gate" for i in range(48))],
}  # fmt: skip
CHANNEL_FP8 = _compressed(
    "float-quantized",
    {"type": "float", "num_bits": 8, "strategy": "channel"},
    {"type": "float", "num_bits": 8, "strategy": "token", "dynamic": True},
)
INT4 = _compressed(
    "pack-quantized", {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 128}
)

# Each has a title, a shape and a format.
MODELS: dict[str, tuple[str, dict[str, Any], dict[str, Any]]] = {
    "qwen-fp8": ("Qwen3-30B-A3B, block FP8", QWEN, BLOCK_FP8),
    "qwen-int4": ("Qwen3-30B-A3B, INT4", QWEN, INT4),
    "llama-fp8": ("Llama-3-8B, FP8 per channel", LLAMA, CHANNEL_FP8),
    "llama-int4": ("Llama-3-8B, INT4", LLAMA, INT4),
}

# The standard deviations of codes whose largest, in a block or a group, is at the type's limit.
FP8_SPREAD, INT4_SPREAD = 112.0, 2.6
CHUNK = 1 << 24  # Drawing a stack of experts at once would take gigabytes.


def config_of(model: str) -> dict[str, Any]:
    _, shape, format = MODELS[model]
    common = {"dtype": "bfloat16", "tie_word_embeddings": False, "hidden_act": "silu"}
    return shape | common | {"quantization_config": format}


def randomise(model: torch.nn.Module) -> None:
    """vLLM's dummy weights are so small that every token would go to the same few experts."""
    for prefix, layer in model.named_modules():
        parameters = {name: x.data for name, x in layer.named_parameters(recurse=False)}
        is_packed = any(name.endswith("weight_packed") for name in parameters)
        for name, x in parameters.items():
            if "weight_scale" in name:
                x.fill_(_deviation(prefix) / (INT4_SPREAD if is_packed else FP8_SPREAD))
            elif name == "weight" and x.dim() == 1:  # A norm's.
                x.fill_(1)
            elif name.endswith(("weight", "weight_packed")):
                seed = zlib.crc32(f"{prefix}.{name}".encode())
                generator = torch.Generator(x.device).manual_seed(seed)
                for rows in x.split(max(1, CHUNK // x[0].numel())):
                    rows.copy_(_drawn(rows, _deviation(prefix), generator))


def _deviation(layer: str) -> float:
    """Untrained attention averages the tokens, so it is kept weak and they stay distinct."""
    return {"embed_tokens": 1.0, "o_proj": 0.002}.get(layer.rpartition(".")[2], 0.02)


def _drawn(like: Tensor, deviation: float, generator: torch.Generator) -> Tensor:
    def normal(spread: float) -> Tensor:
        return torch.empty(like.shape, device=like.device).normal_(0, spread, generator=generator)

    if like.dtype == torch.float8_e4m3fn:
        return normal(FP8_SPREAD).clamp_(-448, 448)
    if like.dtype != torch.int32:
        return normal(deviation)
    # Random bits would have a mean of -0.5, which adds the same vector to every token.
    words = torch.zeros_like(like)
    for shift in range(0, 32, 4):
        words |= (normal(INT4_SPREAD).round_().clamp_(-7, 7).int() + 8) << shift
    return words
