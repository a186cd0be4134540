"""Makes tiny checkpoints with the formats' own packages: `foreign_checkpoints.py FOLDER`.

An architecture and the names of recipes for it may follow the folder. Each checkpoint has a folder
`values` within it, which holds the weights as that package reads them. This runs as a program,
because importing these packages patches transformers.
"""

import importlib
import re
import sys
from functools import partial
from pathlib import Path

import torch
from auto_round.export.export_to_awq.utils import WQLinear_GEMM, dequantize_gemm
from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp
from compressed_tensors import quantization
from compressed_tensors.compressors import BaseCompressor

from tiny_models import FOREIGN, edit_config, edit_tensors, saved

torch.jit.script = lambda function: function  # ModelOpt needs it, and later PyTorch has dropped it.
qtensor = importlib.import_module("modelopt.torch.quantization.qtensor")


def grid(weight, bits, group, symmetric):
    """Scales and zeros that the packers accept. Choosing good ones is not what is tested."""
    size = (len(weight), -(-weight.shape[1] // (weight.shape[1] if group == -1 else group)))
    scales = (torch.rand(size) + 1).half().float() * 2.0 ** -(bits + 2)
    middle = 1 << (bits - 1)
    return scales, torch.full(size, middle) if symmetric else torch.randint(-2, 3, size) + middle


def as_linear(weight):
    layer = torch.nn.Linear(*weight.shape[::-1], bias=False)
    layer.weight.data = weight
    return layer


def gptq(key, weight, bits=4, group=64, symmetric=False, version=1):
    module = qlinear_torch_zp if version == 1 else qlinear_torch
    layer = module.QuantLinear(bits, group, *weight.shape[::-1], False)
    layer.device = "cpu"
    layer.pack(as_linear(weight), *grid(weight, bits, group, symmetric), None, "cpu")
    tensors = {name: x.clone() for name, x in layer.state_dict(prefix=key[:-6]).items()}
    return tensors, layer.float()(torch.eye(weight.shape[1])).T


def act_order(key, weight, symmetric=False):
    """The same groups, with their columns scattered. Layers with one input have one order."""
    seed = sum(map(ord, re.sub("(gate|up|q|k|v)_proj", "", key)))
    order = torch.randperm(weight.shape[1], generator=torch.Generator().manual_seed(seed))
    tensors, values = gptq(key, weight, group=32, symmetric=symmetric)
    shifts = torch.arange(0, 32, 4, dtype=torch.int32)[:, None]
    codes = (tensors[f"{key[:-6]}qweight"][:, None] >> shifts & 15).flatten(0, 1)[order]
    tensors[f"{key[:-6]}qweight"] = (codes.unflatten(0, (-1, 8)) << shifts).sum(1).int()
    return tensors | {f"{key[:-6]}g_idx": (order // 32).int()}, values[:, order]


def awq(key, weight, group=32):
    scales, zeros = (x.T.contiguous() for x in grid(weight, 4, group, False))
    layer = WQLinear_GEMM.from_linear(as_linear(weight), 4, group, False, scales, zeros, "cpu")
    values = dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), 4, group)
    return layer.state_dict(prefix=key[:-6]), values.T


def compressed(key, weight, layout, **settings):
    arguments = quantization.QuantizationArgs(**settings)
    scheme = quantization.QuantizationScheme(targets=["Linear"], weights=arguments)
    scales, zeros = grid(weight, arguments.num_bits, arguments.group_size or -1, False)
    state = {"weight": weight, "weight_scale": scales}
    if not arguments.symmetric:
        state["weight_zero_point"] = (zeros - 8).to(torch.int8)
    if layout.startswith("mx"):
        state["weight_scale"] = 2 ** scales.log2().round()
    if layout.startswith("nv"):
        divisor = 2.0 ** torch.randint(8, 12, (1,))
        rounded = (scales * divisor).to(torch.float8_e4m3fn).float()
        state |= {"weight_global_scale": divisor, "weight_scale": rounded}
    compressor = BaseCompressor.get_value_from_registry(layout)
    tensors = compressor.compress(state, scheme)
    values = compressor.decompress(dict(tensors), scheme)["weight"]
    return {key[:-6] + name: x for name, x in tensors.items()}, values


def modelopt_nvfp4(key, weight):
    packed, scales, factor = qtensor.NVFP4QTensor.quantize(weight, 16)
    values = packed.dequantize(scale=scales, double_scale=factor, block_sizes={-1: 16})
    return {key: packed._quantized_data, f"{key}_scale": scales, f"{key}_scale_2": factor}, values


def modelopt_fp8(key, weight, blocks=None, suffix="_scale"):
    packed, scales = qtensor.FP8QTensor.quantize(weight, block_sizes=blocks)
    values = packed.dequantize(scale=scales, block_sizes=blocks)
    stored = scales[:, None, :, None] if blocks and suffix == "_scale" else scales
    return {key: packed._quantized_data, key + suffix: stored}, values


def mxfp4(weight):
    packed, scales = qtensor.MXFP4QTensor.quantize(weight.contiguous(), 32)
    values = packed.dequantize(scale=scales, block_sizes={-1: 32})
    return packed._quantized_data, scales.view(*weight.shape[:-1], -1), values


def gpt_oss(key, weight):
    codes, scales, values = mxfp4(weight.mT)
    return {f"{key}_blocks": codes.unflatten(-1, (-1, 16)), f"{key}_scales": scales}, values.mT


def deepseek_v4_expert(key, weight):
    codes, scales, values = mxfp4(weight)
    tensors = {key: codes.view(torch.int8), f"{key[:-6]}scale": scales.view(torch.float8_e8m0fnu)}
    return tensors, values


def sglang_expert(key, weight):
    scales, _ = grid(weight, 4, 128, True)
    steps = scales.repeat_interleave(128, 1)
    codes = (weight / steps).round().clamp(-8, 7).to(torch.int8)
    tensors = {key: codes[:, 1::2] << 4 | codes[:, ::2] & 15, f"{key}_scale_inv": scales}
    return tensors, codes * steps


def group(layout, targets=("Linear",), inputs=None, **weights):
    config = {"targets": list(targets), "weights": weights, "format": layout}
    config["input_activations"] = inputs
    return config, partial(compressed, layout=layout, **weights)


def compressed_tensors(**groups):
    """By a pattern for the keys that each takes."""
    configs = {name: config for name, (config, _) in groups.items()}
    first, *others = (config["format"] for config in configs.values())
    config = {
        "quant_method": "compressed-tensors",
        "format": "mixed-precision" if others else first,
    }
    config["ignore"] = ["re:.*mlp.gate$"]  # A router.
    return config | {"config_groups": configs}, {name: pack for name, (_, pack) in groups.items()}


INT4 = {"type": "int", "num_bits": 4, "strategy": "group"}
INT8_CHANNELS = {"type": "int", "num_bits": 8, "strategy": "channel"}
INT8_ROWS = INT8_CHANNELS | {"strategy": "token", "dynamic": True}
FLOAT4 = {"type": "float", "num_bits": 4}
MX = {"strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}
NV = {"strategy": "tensor_group", "group_size": 16, "scale_dtype": "torch.float8_e4m3fn"}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 64, "sym": False, "desc_act": False}
AUTO_ROUND = GPTQ | {"quant_method": "auto-round"}
MODELOPT = {"quant_method": "modelopt", "ignore": ["lm_head", "*mlp.gate"]}
BLOCKS = {-1: 128, -2: 128}
DENSE_FP8 = partial(modelopt_fp8, blocks=BLOCKS, suffix="_scale_inv")
MIXED = {"experts": {"quant_algo": "NVFP4"}, "rest": {"quant_algo": "FP8"}}
# Each has a config, and the packer for the keys that hold each word. The first to match counts.
RECIPES = {
    "gptq": (GPTQ, {"proj": gptq}),
    "gptq-v2-channel": (
        GPTQ | {"group_size": -1, "checkpoint_format": "gptq_v2"},
        {"proj": partial(gptq, group=-1, version=2)},
    ),
    "gptq-8-bit-and-dynamic": (
        GPTQ | {"sym": True, "dynamic": {"+:.*mlp": {"bits": 8, "group_size": 32}, "-:x": {}}},
        {
            "mlp": partial(gptq, bits=8, group=32, symmetric=True),
            "proj": partial(gptq, symmetric=True),
        },
    ),
    "gptq-act-order-experts": (GPTQ | {"group_size": 32, "desc_act": True}, {"proj": act_order}),
    "gptq-conv1d": (GPTQ, {".c_": gptq}),
    "auto-round": (
        AUTO_ROUND | {"packing_format": "auto_round"},
        {"proj": partial(gptq, version=2), "lm_head": partial(gptq, version=2)},
    ),
    "auto-round-awq": (
        AUTO_ROUND | {"packing_format": "auto_round:auto_awq"},
        {"proj": partial(awq, group=64)},
    ),
    "awq-mixtral": (
        {"quant_method": "awq", "w_bit": 4, "q_group_size": 32, "version": "GEMM"},
        {"proj": awq, "experts": awq},
    ),
    "awq-fused": ({"quant_method": "awq", "group_size": 32}, {"proj": awq}),
    "ct-int4-zeros": compressed_tensors(
        proj=group("pack-quantized", **INT4, group_size=64, symmetric=False)
    ),
    "ct-unpacked-and-packed-int8": compressed_tensors(
        mlp=group("pack-quantized", ["re:.*mlp"], type="int", num_bits=8, group_size=32),
        proj=group("int-quantized", **INT4, group_size=32),
    ),
    "ct-mxfp4-and-mxfp8": compressed_tensors(
        experts=group("mxfp4-pack-quantized", ["re:.*experts"], **FLOAT4, **MX),
        proj=group("mxfp8-quantized", type="float", num_bits=8, **MX),
    ),
    "ct-nvfp4-experts": compressed_tensors(proj=group("nvfp4-pack-quantized", **FLOAT4, **NV)),
    "modelopt-mixed": (
        {"quant_algo": "MIXED_PRECISION", "quantized_layers": MIXED},
        {"experts": modelopt_nvfp4, "proj": modelopt_fp8},
    ),
    "modelopt-blocks": (
        MODELOPT | {"quant_algo": "FP8_PB_WO"},
        {"proj": partial(modelopt_fp8, blocks=BLOCKS)},
    ),
    "gpt-oss": ({"quant_method": "mxfp4"}, {"experts": gpt_oss}),
    "fp4-experts": (
        {"quant_method": "fp8", "fmt": "float8_e4m3fn"},
        {".experts": deepseek_v4_expert, "proj": DENSE_FP8},
    ),
    "w4afp8": ({"quant_method": "w4afp8"}, {"experts": sglang_expert, "proj": DENSE_FP8}),
    # Only the tests of serving use the rest.
    "gptq-symmetric-channel": (
        GPTQ | {"sym": True, "group_size": -1},
        {"proj": partial(gptq, group=-1, symmetric=True)},
    ),
    "gptq-symmetric-act-order": (
        GPTQ | {"sym": True, "group_size": 32, "desc_act": True},
        {"proj": partial(act_order, symmetric=True)},
    ),
    "awq": (
        {"quant_method": "awq", "bits": 4, "group_size": 32, "zero_point": True},
        {"proj": awq},
    ),
    "ct-int4": compressed_tensors(proj=group("pack-quantized", **INT4, group_size=128)),
    "gptq-symmetric": (GPTQ | {"sym": True}, {"proj": partial(gptq, symmetric=True)}),
    "awq-experts": (
        {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True}
        | {"modules_to_not_convert": ["self_attn", "mlp.gate"]},
        {"experts": partial(awq, group=128)},
    ),
    "gptq-experts": (
        GPTQ | {"sym": True, "group_size": 128},
        {"experts": partial(gptq, group=128, symmetric=True)},
    ),
    "gptq-8-bit": (
        GPTQ | {"sym": True, "bits": 8},
        {"proj": partial(gptq, bits=8, symmetric=True)},
    ),
    "ct-int8": compressed_tensors(proj=group("int-quantized", inputs=INT8_ROWS, **INT8_CHANNELS)),
    "ct-mxfp8": compressed_tensors(proj=group("mxfp8-quantized", type="float", num_bits=8, **MX)),
    "modelopt-fp8": (MODELOPT | {"quant_algo": "FP8"}, {"proj": modelopt_fp8}),
    "modelopt-nvfp4": (
        MODELOPT | {"quant_algo": "NVFP4", "group_size": 16},
        {"proj": modelopt_nvfp4},
    ),
}


def write(folder, kind, config, packers):
    model = saved(kind, folder)
    model.save_pretrained(folder / "values")
    values = {}

    def pack(tensors):
        for key in [key for key, x in tensors.items() if x.dim() > 1 and "bias" not in key]:
            if packer := next((packers[word] for word in packers if word in key), None):
                turned = torch.t if kind == "gpt2" else lambda x: x
                made, value = packer(key, turned(tensors.pop(key)).contiguous())
                tensors.update({name: x.contiguous() for name, x in made.items()})
                values[key] = turned(value).float().contiguous()

    edit_tensors(folder, pack)
    edit_config(folder, lambda content: content.update(quantization_config=config))
    edit_tensors(folder / "values", lambda tensors: tensors.update(values))


if __name__ == "__main__":
    torch.manual_seed(0)
    kinds = {name: kind for name, (kind, _) in FOREIGN.items()}
    if names := sys.argv[3:]:
        kinds = dict.fromkeys(names, sys.argv[2])
    with torch.no_grad():
        for name, kind in kinds.items():
            write(Path(sys.argv[1]) / name, kind, *RECIPES[name])
