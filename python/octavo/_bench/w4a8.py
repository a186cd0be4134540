"""Prepares and checks the W4A8 cases. Humming races live, and cuBLAS's bf16 runs as context."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import linear

import octavo
from octavo._bench import contenders, humming
from octavo._bench.cases import W4A8Case
from octavo._bench.operands import bf16_weights, quantized_inputs, random_weights
from octavo._bench.result import Entries, Result, admit, check_rows, sample_rows
from octavo._bench.schemes import SCHEMES, Scheme
from octavo._bench.stored import random_stored
from octavo._bench.timing import Call

SCHEME = SCHEMES["w4a8"]
# Humming cannot read QServe's format, so it gets INT4 weights, with either type of 8-bit input.
HUMMING_SCHEMES = (Scheme("int4", "int8", 1, 128), Scheme("int4", "fp8", 1, 128))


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
            f"humming+{each.inputs}": partial(_humming, x, case.n, each) for each in HUMMING_SCHEMES
        }
    return admit(result, entrants)


def _humming(x: Tensor, n: int, scheme: Scheme) -> Sequence[Call]:
    calls = humming.products(x, n, scheme)
    rows = sample_rows(len(x))
    weight = octavo.dequantize(random_stored(scheme, n, x.shape[1], x.device).weight())
    expected = linear(octavo.dequantize(quantized_inputs(x[rows], scheme)), weight)
    check_rows(calls[0]()[rows], expected, humming.TOLERANCE)
    return calls
