"""Runs vLLM's DeepGEMM layers on Octavo, beside its Triton matmul, in Triton's interpreter.

It is a program of its own, as Triton and vLLM each settle these things once in a process.
"""

import os

os.environ |= {"VLLM_TARGET_DEVICE": "cpu", "CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"}

import torch
from vllm.model_executor.kernels.linear.fp8.deep_gemm import _fp8_gemm_nt_op
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.config import fp8_w8a8_moe_quant_config
from vllm.model_executor.layers.fused_moe.experts.deep_gemm_moe import DeepGemmExperts
from vllm.model_executor.layers.quantization.utils import fp8_utils
from vllm.platforms import current_platform

import octavo
from served import distance
from support import rows_of

BLOCK = [128, 128]
TOKENS, HIDDEN, WIDTH, EXPERTS = 128, 256, 128, 3


class PlainLayer:
    """A layer's config, with no option set."""

    in_dtype = torch.float16  # The interpreter has no arithmetic in bf16.

    def __getattr__(self, _):
        return None


def triton_matmul(a, b):
    operands = a.codes, b.codes, a.scales, b.scales
    return fp8_utils.w8a8_triton_block_scaled_mm(*operands, BLOCK, torch.float32)


def loaded(weight):
    return fp8_utils.deepgemm_post_process_fp8_weight_block(
        weight.codes, weight.scales, tuple(BLOCK), use_e8m0=False
    )


def check_linear(x):
    weight = octavo.quantize(torch.randn(192, HIDDEN), BLOCK)
    out = torch.empty(TOKENS, 192, dtype=torch.bfloat16)
    _fp8_gemm_nt_op(x.codes, x.scales, *loaded(weight), out, False)
    assert distance(out, triton_matmul(x, weight)) < 4e-3


def check_experts(x, capability):
    """On Hopper vLLM passes the experts' ends, and otherwise an expert for each row."""
    current_platform.is_device_capability_family = lambda family, *_: family == capability
    gate_up = octavo.quantize(torch.randn(EXPERTS, 2 * WIDTH, HIDDEN) / 16, BLOCK)
    down = octavo.quantize(torch.randn(EXPERTS, HIDDEN, WIDTH), BLOCK)
    weights, ids = torch.rand(TOKENS, EXPERTS).topk(2)
    (w1, scales1), (w2, scales2) = loaded(gate_up), loaded(down)
    config = fp8_w8a8_moe_quant_config(scales1, scales2, block_shape=BLOCK)
    layer = DeepGemmExperts(PlainLayer(), config)
    silu = MoEActivation.SILU
    shapes = layer.workspace_shapes(TOKENS, 2 * WIDTH, HIDDEN, 2, EXPERTS, EXPERTS, None, silu)
    *workspaces, out = (
        torch.full(shape, torch.nan, dtype=layer.moe_config.in_dtype) for shape in shapes
    )
    layer.apply(
        out, x.codes, w1, w2, weights, ids, silu, EXPERTS, None, x.scales, None, *workspaces, None,
        False,
    )  # fmt: skip

    want = torch.zeros(TOKENS, HIDDEN)
    for expert in range(EXPERTS):
        products = triton_matmul(x, rows_of(gate_up, expert)).half()
        codes = torch.empty(TOKENS, WIDTH, dtype=torch.float8_e4m3fn)
        hidden = octavo.QuantizedTensor(*layer._act_mul_quant(products, codes, silu), 128)
        share = (weights * (ids == expert)).sum(1, keepdim=True)
        want += share * triton_matmul(hidden, rows_of(down, expert))
    assert distance(out, want) < 4e-3


if __name__ == "__main__":
    torch.manual_seed(0)
    octavo.compat.deep_gemm.install()
    tokens = octavo.quantize(torch.randn(TOKENS, HIDDEN))
    check_linear(tokens)
    for family in (80, 90):
        check_experts(tokens, family)
