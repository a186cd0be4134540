"""Prepares and checks the W4A8 cases. Humming races live, and cuBLAS's bf16 runs as context."""

import importlib
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import linear

import octavo
from octavo._bench import contenders
from octavo._bench.cases import W4A8Case
from octavo._bench.operands import bf16_weights, random_weights, rotation
from octavo._bench.result import Entries, Result, admit, check_rows, sample_rows
from octavo._bench.schemes import SCHEMES
from octavo._bench.timing import Call

SCHEME = SCHEMES["w4a8"]
GROUP = 128
# Humming takes either type of 8-bit input. The keys are its names for them.
HUMMING_INPUTS: dict[str, Callable[[Tensor], octavo.Int8Rows | octavo.QuantizedTensor]] = {
    "int8": octavo.quantize_int8,
    "float8e4m3": partial(octavo.quantize, block=None),
}
HUMMING_TOLERANCE = 2e-2  # It adds the parts of a split sum in bf16.


def entries(case: W4A8Case, result: Result, peers: Sequence[str], device: torch.device) -> Entries:
    x = torch.randn(case.m, case.k, dtype=torch.bfloat16, device=device)
    a = octavo.quantize_int8(x, scale_dtype=torch.float16)
    weights = random_weights(SCHEME, case.n, case.k, device)
    result.plan = octavo.explain_matmul(a, weights[0])

    def ours() -> Sequence[Call]:
        calls = [partial(octavo.matmul, a, each, out_dtype=torch.float16) for each in weights]
        rows = sample_rows(case.m)
        expected = linear(octavo.dequantize(a)[rows], octavo.dequantize(weights[0]))
        check_rows(calls[0]()[rows], expected, tolerance=5e-4)  # One rounding to fp16.
        return calls

    def bf16() -> Sequence[Call]:
        calls = [partial(linear, x, each) for each in bf16_weights(SCHEME, case.n, case.k, device)]
        calls[0]()  # cuBLAS cannot start up during graph capture.
        return calls

    entrants: dict[str, Callable[[], Sequence[Call]]] = {"octavo": ours, contenders.BF16: bf16}
    if "humming" in peers:
        entrants |= {
            f"humming+{each}": partial(humming, x, case.n, each) for each in HUMMING_INPUTS
        }
    return admit(result, entrants)


def humming(x: Tensor, n: int, inputs: str) -> Sequence[Call]:
    """It cannot read QServe's format, so it gets symmetric INT4 weights in groups of 128."""
    (m, k), device = x.shape, x.device
    codes = torch.randint(16, (n, k), dtype=torch.uint8, device=device)
    scales = (torch.rand(n, k // GROUP, dtype=x.dtype, device=device) + 0.5) / 256
    layer = importlib.import_module("humming.layer").HummingLayer(
        shape_n=n,
        shape_k=k,
        weight_config={"dtype": "uint4", "group_size": GROUP},
        input_config={"dtype": inputs},
        pad_n_to_multiple=256,
        pad_k_to_multiple=GROUP,
        torch_dtype=x.dtype,
    )
    packed = (codes[:, 0::2] | codes[:, 1::2] << 4).view(torch.int32)
    layer.to_empty(device=device).locks.zero_()
    layer.load_from_tensors({"weight": packed, "weight_scale": scales})
    layer.transform()
    # Given no tile, it would compile the kernels of every row count.
    tile = importlib.import_module("humming.tune").get_heuristics_config(
        layer.humming_config, shape_m=m, gemm_type="dense"
    )
    a = HUMMING_INPUTS[inputs](x)
    multiply = partial(
        importlib.import_module("humming.forward").humming_forward,
        layer.humming_config,
        a.codes,
        input_scale=a.scales,
        weight_scale_2=getattr(layer, "weight_scale_2", None),
        tuning_config={**tile, "use_pdl": True},
    )
    calls = [
        partial(multiply, each, layer.weight_scale.data.clone(), locks=layer.locks.clone())
        for each in rotation(layer.weight.data)
    ]
    rows = sample_rows(m)
    values = (codes.unflatten(1, (-1, GROUP)).float() - 8) * scales[..., None]
    expected = linear(octavo.dequantize(a)[rows], values.flatten(1))
    check_rows(calls[0]()[rows], expected, HUMMING_TOLERANCE)
    return calls
