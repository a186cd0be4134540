"""Small transformers models with random weights, and ways to alter their checkpoints."""

import copy
import json

import torch
import transformers
from safetensors.torch import load_file, save_file

import octavo
from octavo._cli import main

SIZES = {"vocab_size": 96, "hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
DECODER = SIZES | {"num_key_value_heads": 4, "intermediate_size": 256}
CONFIGS = {
    "llama": DECODER | {"attention_bias": True},
    "gpt2": SIZES | {"bos_token_id": 0, "eos_token_id": 0},
    "qwen3_moe": DECODER
    | {"moe_intermediate_size": 128, "num_experts": 4, "num_experts_per_tok": 4},
    "falcon": SIZES,
    "granitemoe": DECODER | {"num_local_experts": 3, "num_experts_per_tok": 3},
    "mixtral": DECODER | {"num_local_experts": 3, "num_experts_per_tok": 3},
    "deepseek_v3": DECODER
    | {"moe_intermediate_size": 128, "n_routed_experts": 4, "num_experts_per_tok": 4, "n_group": 1}
    | {"topk_group": 1, "first_k_dense_replace": 1, "q_lora_rank": 128, "kv_lora_rank": 128}
    | {"qk_rope_head_dim": 32, "qk_nope_head_dim": 32, "v_head_dim": 32},
}
# These are not quantised in every test.
OTHER_CONFIGS = {
    # As in the real one, two ranks cannot share its groups evenly.
    "gpt_oss": DECODER
    | {"num_local_experts": 4, "num_experts_per_tok": 4, "head_dim": 32, "intermediate_size": 160},
    "hrm_text": DECODER | {"head_dim": 32},  # Its files fuse layers that its model keeps apart.
    "llama4_text": DECODER | {"num_local_experts": 3, "num_experts_per_tok": 3, "head_dim": 32},
    "olmo_hybrid": DECODER | {"pad_token_id": 0, "eos_token_id": 0},  # It joins its convolutions.
    "phimoe": DECODER | {"num_local_experts": 2},  # Its router is a subclass of nn.Linear.
}
# What foreign_checkpoints.py makes: each one's architecture, and the formats of its weights.
FOREIGN = {
    "gptq": ("llama", "int4"),
    "gptq-v2-channel": ("llama", "int4"),
    "gptq-8-bit-and-dynamic": ("llama", "int4 int8"),
    "gptq-act-order-experts": ("qwen3_moe", "int4"),
    "gptq-conv1d": ("gpt2", "int4"),
    "auto-round": ("llama", "int4"),
    "auto-round-awq": ("deepseek_v3", "int4"),
    "awq-mixtral": ("mixtral", "int4"),
    "awq-fused": ("hrm_text", "int4"),
    "ct-int4-zeros": ("llama", "int4"),
    "ct-unpacked-and-packed-int8": ("llama", "int4 int8"),
    "ct-mxfp4-and-mxfp8": ("qwen3_moe", "mxfp4 fp8"),
    "ct-nvfp4-experts": ("qwen3_moe", "nvfp4"),
    "modelopt-mixed": ("qwen3_moe", "nvfp4 fp8"),
    "modelopt-blocks": ("llama", "fp8"),
    "gpt-oss": ("gpt_oss", "mxfp4"),
    "fp4-experts": ("qwen3_moe", "mxfp4 fp8"),
    "w4afp8": ("qwen3_moe", "int4 fp8"),
}
IS_OLDEST_TRANSFORMERS = transformers.__version__.startswith("5.17.")
QUANTIZED = (octavo.nn.QuantizedLinear, octavo.nn.QuantizedExperts)


def make(kind, **changes):
    """Every token takes every expert, so that rounding cannot change the routing."""
    config = transformers.AutoConfig.for_model(
        kind, initializer_range=0.05, **(CONFIGS | OTHER_CONFIGS)[kind] | changes
    )
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.data.normal_(std=0.1)
    return model


def saved(kind, folder, max_shard_size="1GB", **changes):
    model = make(kind, **changes)
    model.save_pretrained(folder, max_shard_size=max_shard_size)
    return model


def load(folder, **options):
    return octavo.from_pretrained(folder, **{"device": "cpu"} | options)


def quantized(kind, folder, *flags, **changes):
    original = saved(kind, folder / "plain", **changes)
    assert main(["quantize", str(folder / "plain"), str(folder / "out"), *flags]) == 0
    return original, folder / "out"


@torch.no_grad()
def logits(model):
    return model(torch.arange(5, 29, device=model.device).view(2, -1)).logits.float().cpu()


def distance(got, want):
    return float((logits(got) - logits(want)).norm() / logits(want).norm())


def quantized_layers(model):
    return {name: each for name, each in model.named_modules() if isinstance(each, QUANTIZED)}


def input_formats(model):
    return {each.input_format for each in quantized_layers(model).values()}


def twin(model, original):
    """The original, with the quantised model's weights dequantised into it."""
    result = copy.deepcopy(original)
    for name, layer in quantized_layers(model).items():
        if isinstance(layer, octavo.nn.QuantizedExperts):
            module = result.get_submodule(name)
            stacks = [each for each in module.parameters() if each.dim() == 3]
            for stack, weight in zip(stacks, map(octavo.dequantize, layer.quantized), strict=True):
                stack.data.copy_(weight.mT if module.is_transposed else weight)
            continue
        weight = octavo.dequantize(layer.quantized).cpu()
        module = result.get_submodule(name)
        module.weight.data.copy_(weight if isinstance(module, torch.nn.Linear) else weight.T)
    return result


def edit_tensors(folder, change):
    path = folder / "model.safetensors"
    tensors = {key: value.clone() for key, value in load_file(path).items()}
    change(tensors)
    save_file(tensors, path, metadata={"format": "pt"})


def settings_of(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def edit_config(folder, change):
    config = json.loads((folder / "config.json").read_text())
    change(config)
    (folder / "config.json").write_text(json.dumps(config))
